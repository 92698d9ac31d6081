import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.analysis.lanes import lanes
from workbench.record import schema


def laid_out(spans):
    events = pd.DataFrame(spans, columns=["start_us", "duration_us"]).assign(
        device="cpu", thread="1", kind="op"
    )
    (lane,) = lanes(schema.conform("events", events))
    return lane.events


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12)), min_size=1, max_size=25))
def test_every_event_has_a_row_in_which_it_overlaps_no_other(spans):
    events = laid_out(spans)
    assert len(events) == len(spans)
    for _, row in events.groupby("row"):
        assert ((row.start_ns + row.duration_ns).to_numpy()[:-1] <= row.start_ns.to_numpy()[1:]).all()


def test_callees_go_under_their_callers_and_a_chain_of_overlaps_needs_two_rows():
    assert laid_out([(0, 10), (0, 4), (1, 1), (4, 6), (10, 1)]).row.tolist() == [0, 1, 2, 1, 0]
    assert laid_out([(10 * n, 11) for n in range(50)]).row.max() == 1
