"""The values that a session's comparisons return, and the collection of all of them so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from workbench.bisection.fault import Fault
from workbench.measure.outcome import Measurement, Outcomes
from workbench.options import Options
from workbench.record.schema import Finding
from workbench.session.memory_profile import NodeCosts, Timelines
from workbench.split.partition import Partition
from workbench.split.subgraphs import Subgraph

NOT_REACHED = "the run ended before it was measured"


@dataclass(frozen=True)
class Compared:
    """The comparison of the backends on a subgraph, an unsplit graph or the whole step."""

    subgraph: Subgraph | None
    """None for the whole step."""
    outcomes: Outcomes
    timelines: Timelines | None = None
    node_costs: NodeCosts | None = None
    findings: Sequence[Finding] = ()
    equals: Mapping[Subgraph, Outcomes] = field(default_factory=dict)
    """The checks of the subgraphs that are equal to this one, and share its times."""


@dataclass(frozen=True)
class Contrast:
    """One way to run something, beside the way that it is compared `against`."""

    kind: str
    graph: str | None
    backend: str
    against: str | None
    phase: str
    subject: Measurement
    other: Measurement


@dataclass
class Results:
    partition: Partition
    backends: Sequence[str]
    options: Options
    replays_graphs: bool
    """Whether the totals come from the unsplit graphs, as under `capture`, or from the user's function."""
    by_fingerprint: dict[str, Outcomes] = field(default_factory=dict)
    checked: dict[Subgraph, Outcomes] = field(default_factory=dict)
    """The outcomes on each subgraph's own inputs. Only one of equal subgraphs has times."""
    step: Outcomes | None = None
    rough_step_us: float | None = None
    """Eager's time by itself, which stands in until the whole step is compared."""
    contrasts: list[Contrast] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    timelines: list[Timelines] = field(default_factory=list)
    node_costs: dict[str, NodeCosts] = field(default_factory=dict)
    """By fingerprint."""
    pending_reason: str = NOT_REACHED
    """The error of the rows that haven't been measured."""

    def add(self, compared: Compared) -> None:
        if compared.subgraph is None:
            self.step = compared.outcomes
        else:
            self.by_fingerprint[compared.subgraph.fingerprint] = compared.outcomes
            self.checked.update({compared.subgraph: compared.outcomes, **compared.equals})
            if compared.node_costs is not None:
                self.node_costs[compared.subgraph.fingerprint] = compared.node_costs
        if compared.timelines is not None:
            self.timelines.append(compared.timelines)

    def has_worked(self, whole: Subgraph, backend: str) -> bool:
        """Whether the backend was correct on the whole step, or on any subgraph of this unsplit graph."""
        subgraphs = self.partition.subgraphs_of[whole]
        measured = [self.step, *(self.by_fingerprint.get(subgraph.fingerprint) for subgraph in subgraphs)]
        outcomes = (outcomes[backend] for outcomes in measured if outcomes and backend in outcomes)
        return any(outcome.first_problem() is None for outcome in outcomes)

    def why_no_peak(self) -> str | None:
        """Why the peak of one replayed graph can't stand for the peak of the step, if it can't."""
        graphs = self.partition.unsplit
        if len(graphs) > 1:  # A graph with dynamic sizes is replayed at each set of shapes that it had.
            count = len({replay.subgraph.graph for replay in graphs})
            ran = "The graph" if count == 1 else f"The {count} graphs"
            if count < len(graphs):
                return f"{ran} ran at {len(graphs)} sets of shapes, and each set is replayed alone"
            return f"There are {count} graphs, and each is replayed alone"
        if any(replay.subgraph.calls_overlap for replay in graphs):
            return "The graph runs several times before its backward pass, and is replayed once"
        return None
