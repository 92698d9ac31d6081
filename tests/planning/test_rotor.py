import random

import pytest

from workbench.planning.chain import Chain, Checkpoint, Stage, stages_in
from workbench.planning.rotor import Solution, smallest


def random_stages(seed):
    draw, stages = random.Random(seed).randint, []
    for _ in range(draw(2, 7)):
        output, shared, gradient = draw(1, 6), draw(0, 1), draw(0, 3)
        kept = output + shared + draw(0, 12)
        peaks = kept + draw(0, 4), output + shared + draw(0, 6), kept + gradient + output + draw(0, 4)
        stages.append(Stage(draw(1, 30), draw(1, 30), output, kept, *peaks, gradient, shared, output))
    return stages


def every_schedule(first, last):
    if first == last:
        yield (last,)
        return
    yield from ((first, *rest) for rest in every_schedule(first + 1, last))
    for end in range(first, last):
        for inner in every_schedule(first, end):
            yield from ((Checkpoint(inner), *rest) for rest in every_schedule(end + 1, last))


def simulate(stages, schedule):
    """Runs the schedule operation by operation, and records what is in memory."""
    memory, levels, time_us = {}, [], 0

    def run(entries, is_first):
        nonlocal time_us
        for entry in entries:
            for position, n in enumerate(stages_in(entry)):
                stage, saves = stages[n], isinstance(entry, int)
                time_us += stage.forward_us
                passing = stages[n - 1].output_bytes if position else 0
                levels.append(
                    sum(memory.values())
                    + passing
                    + (stage.forward_peak_bytes if saves else stage.bare_peak_bytes)
                )
                memory["shared", n] = stage.shared_bytes
            memory[id(entry), n] = (
                stage.kept_bytes - stage.shared_bytes * is_first if saves else stage.output_bytes
            )
        for entry in reversed(entries):
            n = stages_in(entry)[-1]
            del memory[id(entry), n]
            if isinstance(entry, Checkpoint):
                run(entry.inner, False)
                continue
            time_us += stages[n].backward_us
            memory["incoming"] = 0
            levels.append(
                sum(memory.values()) - stages[n].shared_bytes * is_first + stages[n].backward_peak_bytes
            )
            memory["gradient", n], memory["incoming"] = stages[n].gradient_bytes, stages[n - 1].incoming_bytes

    run(schedule, True)
    return time_us, max(levels)


@pytest.mark.parametrize("seed", range(30))
def test_the_planner_equals_brute_force_at_every_limit(seed):
    stages = random_stages(seed)
    chain = Chain(stages)
    costs = [simulate(stages, schedule) for schedule in every_schedule(0, len(stages) - 1)]
    most = max(peak for _, peak in costs)
    solution = Solution(chain, most, slots=most)
    for limit in range(most + 1):
        fastest = min((time_us for time_us, peak in costs if peak <= limit), default=None)
        schedule = solution.schedule(limit)
        assert (schedule is None) == (fastest is None)
        if schedule is not None:
            time_us, peak = simulate(stages, schedule)
            assert time_us == fastest and peak <= limit
            assert chain.cost(schedule)[:2] == (time_us, peak)
    assert simulate(stages, smallest(chain))[1] == min(peak for _, peak in costs)


@pytest.mark.parametrize("seed", range(10))
def test_few_slots_never_break_the_limit(seed):
    chain = Chain(random_stages(seed))
    limit = chain.cost(chain.plain()).peak_bytes + 25
    solution = Solution(chain, limit, slots=17)
    found = {room: schedule for room in range(18) if (schedule := solution.schedule(room))}
    assert found
    assert all(simulate(chain.stages, schedule)[1] <= limit * room / 17 for room, schedule in found.items())


def test_the_square_root_rule_makes_three_segments_of_nine_layers():
    chain = Chain([Stage(1, 1, 1, 1, 1, 1, 1)] * 10)
    assert chain.square_root(range(9)) == (Checkpoint((0, 1, 2)), Checkpoint((3, 4, 5)), 6, 7, 8, 9)
