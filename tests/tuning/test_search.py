"""The search and the standings, on made-up results."""

import dataclasses

import pytest

from workbench.measure.outcome import Measurement, Outcome
from workbench.planning.module_plan import ModulePlan
from workbench.record.statistics import paired_ratio
from workbench.tuning.choices import BASELINE, DEFAULT, Compilers
from workbench.tuning.model_access import Blocks
from workbench.tuning.search import Search
from workbench.tuning.standings import Goal, Standings, Trial
from workbench.tuning.step_facts import StepFacts

PLAIN = StepFacts("f", "", "", {}, "cuda", False, False, None, "fn", None, False, (), (), 100, {})
TRAINING = dataclasses.replace(PLAIN, is_training=True)


def outcomes(times_us, peaks=None, errors=None):
    rounds = {label: [time_us * (1 + n / 1e4) for n in range(8)] for label, time_us in times_us.items()}
    return {
        label: Outcome(
            {
                "step": Measurement(
                    median_us=times_us[label],
                    ratio=paired_ratio(each, rounds[BASELINE]),
                    relative_error=(errors or {}).get(label, 0),
                )
            },
            total_peak_bytes=(peaks or {}).get(label, 1000),
            rounds_us={"step": each},
        )
        for label, each in rounds.items()
    }


class Machine:
    """Each word of a label multiplies the time by its factor. A factor of None is a failure."""

    def __init__(self, factors, peak=lambda choices: 1000, error=0.01, **goal):
        self.factors, self.peak, self.error = factors, peak, error
        goal = {"kind": "time", "memory_limit": None, "max_error": None, "budget_s": 1, **goal}
        self.standings = Standings(Goal(**goal))
        first = outcomes({BASELINE: 100})
        self.standings.add(Trial(None, first[BASELINE]), first)

    def attempt(self, choices, varies=None):
        label, time_us = choices.label, 100
        if label not in self.standings.trials:
            for word in label.split(" + "):
                time_us = time_us and (factor := self.factors.get(word, 1)) and time_us * factor
            known = {trial.label: trial.step.median_us for trial in self.standings.finalists()}
            found = {label: Outcome.unmeasured(("step",), "failed", "no")}
            if time_us:
                error = self.error if choices.lowers_precision else 0
                found = outcomes({**known, label: time_us}, {label: self.peak(choices)}, {label: error})
            self.standings.add(Trial(choices, found[label]), found)
        return self.standings.trials[label]

    def plan(self, memory_limit):
        return ModulePlan(("a", "b"), memory_limit, True)

    def search(self, facts, backends=("inductor",)):
        Search(self, self.standings, facts, Compilers.of(backends).choices).run()
        return list(self.standings.trials)[1:]


def test_settings_that_help_eager_mode_are_compiled_first_and_harmless_ones_later():
    facts = dataclasses.replace(PLAIN, has_convolutions=True, other_attention=("CUDNN_ATTENTION", "MATH"))
    factors = {
        "channels-last": 0.8,
        "cudnn attention": 1.1,
        "math attention": 2,
        DEFAULT: 0.9,
        "freezing": 0.9,
    }
    machine = Machine(factors)
    assert machine.search(facts)[3:] == [
        "torch.compile",
        "torch.compile + freezing + channels-last",
        "torch.compile + freezing + channels-last + cudnn attention",
        "torch.compile + freezing",
    ]
    assert machine.standings.best.label == "torch.compile + freezing + channels-last"


def test_a_combination_that_fails_is_tried_in_parts():
    machine = Machine({"channels-last": 0.8, DEFAULT: 0.9, "freezing": None})
    machine.search(dataclasses.replace(PLAIN, has_convolutions=True))
    assert machine.standings.best.label == "torch.compile + channels-last"


@pytest.mark.parametrize(("max_error", "is_tried", "wins"), [(None, 0, 0), (0.001, 1, 0), (0.05, 1, 1)])
def test_a_lower_precision_needs_a_max_error_that_allows_it(max_error, is_tried, wins):
    machine = Machine({"bfloat16 autocast": 0.5, DEFAULT: 0.9}, max_error=max_error)
    tried = machine.search(dataclasses.replace(TRAINING, lower_precisions=("bfloat16",)))
    assert any("autocast" in label for label in tried) == is_tried
    assert machine.standings.best.label == ("torch.compile + bfloat16 autocast" if wins else DEFAULT)


def test_equal_blocks_are_compiled_before_the_whole_and_a_failing_compiler_is_left():
    machine = Machine({"regional torch.compile": None, DEFAULT: None, "aot_eager": 0.9})
    facts = dataclasses.replace(TRAINING, blocks=Blocks(("h",), None, False, True))
    assert machine.search(facts, ("inductor", "aot_eager")) == [
        "regional torch.compile",
        "torch.compile",
        "regional aot_eager",
        "aot_eager",
    ]


def test_under_a_limit_the_fastest_that_fits_wins_and_the_budget_is_searched():
    def peak(choices):
        return 500 if choices.plan else 400 + 600 * (choices.memory_budget or 1)

    machine = Machine({DEFAULT: 0.7, "2 checkpoints": 1.3}, peak, memory_limit=600)
    machine.search(TRAINING)
    best, default = machine.standings.best, machine.standings.trials[DEFAULT]
    assert best.choices.memory_budget is not None and 500 < best.peak_bytes <= 600
    assert machine.standings.why_dropped(default) == "its peak of 1000 B is above the limit of 600 B"


def test_the_goal_of_memory_takes_the_lowest_peak_and_then_the_fastest():
    machine = Machine({DEFAULT: 0.7, "2 checkpoints": 1.3}, lambda c: 500 if c.plan else 900, kind="memory")
    machine.search(TRAINING)
    assert machine.standings.best.label == "torch.compile + 2 checkpoints"


@pytest.mark.parametrize(
    ("default_us", "winner_us", "recipe"),
    [(90, 70, "torch.compile + freezing"), (90, 89.5, DEFAULT), (105, 99.5, BASELINE)],
)
def test_a_lucky_winner_gives_way_to_a_plainer_one_in_the_fresh_rounds(default_us, winner_us, recipe):
    machine = Machine({DEFAULT: 0.9, "freezing": 0.5})
    machine.search(PLAIN)
    fresh = {BASELINE: 100, DEFAULT: default_us, "torch.compile + freezing": winner_us}
    machine.standings.confirm(outcomes(fresh))
    assert machine.standings.best.label == recipe
    assert machine.standings.best.ratio == pytest.approx(fresh[recipe] / 100)
