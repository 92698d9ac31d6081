"""Words the comment at the top of a recipe: what it gains, and where that was measured."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from workbench import units
from workbench.record.statistics import Ratio
from workbench.tuning.choices import BASELINE, DEFAULT
from workbench.tuning.standings import Standings, Trial
from workbench.tuning.step_facts import StepFacts

_WIDTH = 100


def claim_of(winner: Trial, standings: Standings, facts: StepFacts) -> str:
    sentences = [*_gain(winner, standings), *_conditions(facts)]
    wrap = textwrap.TextWrapper(_WIDTH, "# ", "#   ", break_long_words=False, break_on_hyphens=False).wrap
    return "".join(f"{line}\n" for sentence in sentences for line in wrap(units.printable(sentence)))


def _gain(winner: Trial, standings: Standings) -> Iterator[str]:
    baseline = standings.trials[BASELINE]
    if winner is baseline:
        others = (trial for trial in standings.trials.values() if trial is not baseline)
        measured = sum(t.ratio is not None and t.step.check != "partial" for t in others)
        if measured:
            yield f"Nothing beats the code as it stands, of {units.counted(measured, 'usable candidate')}."
        else:
            yield "The code stays as it stands, because no candidate could be measured and checked."
        peak = units.size(winner.peak_bytes)
        yield f"A step takes {units.duration(winner.step.median_us)}, with a peak of {peak}."
        return
    assert winner.step.ratio is not None
    # Two medians from a busy machine can disagree with the paired ratio, so the second time is derived.
    before_us = winner.baseline_us or 0
    times = (
        f"a step of {units.duration(before_us)} becomes {units.duration(before_us * winner.step.ratio.value)}"
    )
    speed = _speed(winner.step.ratio, "the code as it stands")
    yield f"{'Gain' if winner.step.ratio.value < 1 else 'Cost'}: it {speed}, so {times}."
    if standings.against_default is not None:
        yield f"It {_speed(standings.against_default, f'default {DEFAULT}')}."
    if not standings.is_confirmed:
        yield "The search ended before it could confirm this, so the gain may be overstated."
    limit = standings.goal.memory_limit
    within = f", within the limit of {units.size(limit)}" if limit is not None else ""
    yield f"Peak memory: {units.size(winner.peak_bytes)} against {units.size(baseline.peak_bytes)}{within}."
    yield f"Error: {_error(winner)}."
    if winner.step.check == "partial":
        yield "Some results change from one call to the next, and couldn't be checked."
    step = winner.step
    cached = ", with part of the code found in a cache" if step.compile_cached else ""
    yield (
        f"Compile time: {units.seconds(step.compile_s)}{cached}." if step.compile_s else "Compile time: none."
    )


def _speed(ratio: Ratio, other: str) -> str:
    if ratio.value > 1:
        return (
            f"takes {ratio.value:.2f}x as long as {other} (95% interval {ratio.low:.2f} to {ratio.high:.2f})"
        )
    interval = f"{1 / ratio.high:.2f} to {1 / ratio.low:.2f}"
    return f"is {1 / ratio.value:.2f}x as fast as {other} (95% interval {interval})"


def _error(winner: Trial) -> str:
    step, precision = winner.step, winner.outcome.precision
    if step.check == "statistical" and precision is None:
        return "it draws other random numbers, and its results agree in their distribution"
    if step.relative_error is None:
        return "unknown"
    if not step.relative_error:
        return "none, as its results equal those of the code as it stands"
    cause = f", as it computes in {precision}" if precision else ""
    return f"{step.relative_error:.1e}, relative to the results of the code as it stands{cause}"


def _conditions(facts: StepFacts) -> Iterator[str]:
    machine = facts.machine
    without = ", all under torch.no_grad()" if facts.drops_autograd else facts.surroundings
    yield f"Measured for {facts.name} on {facts.inputs}: {facts.description}{without}."
    threads = f" with {units.counted(machine['threads'], 'thread')}" if facts.device_type == "cpu" else ""
    yield f"Machine: {machine['device_name']}{threads}, torch {machine['versions']['torch']}."
