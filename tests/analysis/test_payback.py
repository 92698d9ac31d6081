from workbench.analysis.payback import payback

BASELINE = {"step_us": 1000.0, "compile_s": 1.0, "verdict": "baseline"}
FASTER = {"verdict": "faster", "compile_s": 3.0, "ratio": 0.75, "ratio_low": 0.5, "ratio_high": 0.875}


def test_the_extra_compile_time_is_divided_by_the_saving_and_by_the_ends_of_its_interval():
    found = payback(FASTER, BASELINE)
    assert (found.saved_us, found.calls, found.fewest, found.most) == (250, 8000, 4000, 16000)
    assert payback({**FASTER, "compile_s": 0.5}, BASELINE).calls == 0


def test_only_a_clear_saving_gives_a_number():
    found = [payback({**FASTER, "verdict": verdict}, BASELINE) for verdict in ("slower", "unclear")]
    assert [(each.calls, each.instead) for each in found] == [(None, "never"), (None, "unclear")]
    assert payback(BASELINE, BASELINE) is payback({**FASTER, "verdict": None}, BASELINE) is None
