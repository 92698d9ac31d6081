"""A program that was written against a release keeps working. The JSON files are never written again."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


def broken_calls(released, now):
    """A parameter may be added only where no existing call can notice it."""
    by_name = {parameter[0]: parameter for parameter in now}
    yield from (f"parameter {old[0]}" for old in released if by_name.get(old[0]) != old)
    positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    if now[: len(positional)] != positional:
        yield "the order of the parameters"
    required = (p for p in now if p[2] is None and not p[1].startswith("VAR"))
    yield from (f"new required parameter {new[0]}" for new in required if new not in released)


def losses(released, now, path=()):
    """What the release has and today's code lacks, each with the path to it."""
    if path[-1:] == ("parameters",) and isinstance(released, list):
        yield from ((*path, problem) for problem in broken_calls(released, now))
    elif path[-1:] == ("arguments",):
        yield from [path] if len(now) < len(released) else []
    elif isinstance(released, dict) and isinstance(now, dict):
        for key, value in released.items():
            yield from losses(value, now[key], (*path, key)) if key in now else [(*path, key)]
    elif isinstance(released, list):
        yield from ((*path, name) for name in released if name not in now)
    elif released != now:
        yield path


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_all_that_was_released_is_still_there(release, tmp_path):
    assert list(losses(json.loads(release.read_text()), surface(tmp_path))) == []


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("released", "now"),
    [
        ({"run": {"totals": None}}, {"run": {}}),
        ({"columns": {"ratio": "number"}}, {"columns": {"ratio": "text"}}),
        ({"flags": ["--html"]}, {"flags": ["--report"]}),
        ({"parameters": [A, B]}, {"parameters": [A]}),
        ({"parameters": [A]}, {"parameters": [B, A]}),
        ({"parameters": [B]}, {"parameters": [[*B[:2], "2"]]}),
        ({"parameters": [B]}, {"parameters": [B, ["c", "KEYWORD_ONLY", None]]}),
    ],
)
def test_a_breaking_change_is_noticed(released, now):
    assert list(losses(released, now))
    assert not list(losses(released, released))
