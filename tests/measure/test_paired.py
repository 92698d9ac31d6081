"""The paired timer against a simulated machine, so that nothing here is timed."""

import gc
import random

import pytest

from workbench.measure.paired import run_rounds


class Machine:
    """A simulated machine whose speed changes now and then, and which adds noise to each call."""

    def __init__(self, noise=0.0, drift=False, seed=0):
        self.now_s, self.calls = 0.0, []
        self._noise, self._drift, self._random, self._slowness = noise, drift, random.Random(seed), 1.0

    def candidate(self, name, cost_s):
        def run():
            if self._drift and self._random.random() < 0.02:
                self._slowness = self._random.uniform(1, 3)
            spent_s = cost_s * self._slowness * self._random.lognormvariate(0, self._noise)
            self.now_s += spent_s
            self.calls.append(name)
            return {"forward": spent_s * 1e6}

        return run

    def compare(self, costs_s, **options):
        candidates = {name: self.candidate(name, cost_s) for name, cost_s in costs_s.items()}
        return run_rounds(candidates, "a", now_s=lambda: self.now_s, **{"patience_s": 0.5, **options})


def verdicts(slowdown):
    machines = (Machine(noise=0.05, drift=True, seed=seed) for seed in range(40))
    rounds = (machine.compare({"a": 0.002, "b": 0.002 * slowdown}) for machine in machines)
    return [each.ratio("b", "a", "forward").verdict for each in rounds]


def test_equal_candidates_are_rarely_told_apart_on_a_drifting_machine():
    assert sum(verdict in ("faster", "slower") for verdict in verdicts(1.0)) <= 2


def test_five_percent_is_found_on_a_drifting_machine():
    assert verdicts(1.05).count("slower") >= 38


def test_rounds_are_interleaved_and_shuffled():
    machine = Machine()
    machine.compare({"a": 0.01, "b": 0.02})
    pairs = list(zip(machine.calls[::2], machine.calls[1::2], strict=True))
    assert set(pairs) == {("a", "b"), ("b", "a")}


def test_a_clear_answer_stops_early_and_a_close_one_uses_its_time():
    clear, close = Machine(noise=0.02), Machine(noise=0.3)
    assert clear.compare({"a": 0.001, "b": 0.002}).ratio("b", "a", "forward").value == pytest.approx(
        2, rel=0.03
    )
    close.compare({"a": 0.001, "b": 0.00102})
    assert clear.now_s < 0.1
    assert close.now_s == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("base_s", "cost_s", "count"), [(0.5, 1, 6), (0.5, 0.505, 15), (2, 2.02, 9)])
def test_slow_work_gets_few_rounds_unless_the_answer_is_close(base_s, cost_s, count):
    assert len(Machine().compare({"a": base_s, "b": cost_s}).times_us["b"]["forward"]) == count


def test_a_deadline_leaves_just_enough_rounds_for_an_interval():
    rounds = Machine(noise=0.3).compare({"a": 0.01, "b": 0.01}, deadline_s=0)
    assert len(rounds.times_us["b"]["forward"]) == 6
    assert rounds.ratio("b", "a", "forward") is not None


def test_quick_work_is_called_several_times_in_a_round():
    machine = Machine()
    rounds = machine.compare({"a": 0.0001, "b": 0.0001})
    assert machine.calls.count("b") == 1 + 10 * len(rounds.times_us["b"]["forward"])


def test_a_candidate_that_raises_drops_out_alone():
    machine, calls = Machine(), iter(range(4))
    candidates = {name: machine.candidate(name, 0.01) for name in "ab"}
    candidates["c"] = lambda: {"forward": 1.0 + next(calls)}
    rounds = run_rounds(candidates, "a", now_s=lambda: machine.now_s)

    assert list(rounds.errors) == ["c"]
    assert list(rounds.times_us) == ["a", "b"]
    assert rounds.ratio("b", "a", "forward").verdict == "same"
    assert gc.isenabled()
