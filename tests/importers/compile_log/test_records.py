"""Damaged logs, and the limits."""

import gzip
import json
import random

import pytest

import workbench as wb
from tests.compile_logs import artifact, break_text, compiled, imported, messages, record
from workbench.importers.compile_log import compiles, records
from workbench.importers.compile_log.damage import Damage
from workbench.importers.compile_log.tables import RankTables
from workbench.importers.limits import UnreadableError

FIRST = compiled("0/0", artifacts=[("dynamo_graph_break_reason", break_text(12))])
LOG = FIRST + compiled("0/1", size=3)


def read(text, size=None):
    content, damage = text.encode(), Damage()
    size = size or len(content)
    chunks = [content[start : start + size] for start in range(0, len(content), size)]
    return list(records.read(chunks, damage)), damage


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("size", [1, 2, 3, 64])
def test_line_ends_and_the_size_of_chunks_change_nothing(line_end, size):
    found, damage = read(LOG.replace("\n", line_end), size)
    assert (found, damage) == (read(LOG)[0], Damage(records=LOG.count("V0718")))
    assert break_text(12).encode() in [each.payload for each in found]


def test_a_payload_keeps_its_own_carriage_returns_and_tabs():
    assert read(artifact("a", "one\r\n\ttwo\r"))[0][0].payload == b"one\r\n\ttwo\r"


def test_other_output_anywhere_is_counted_and_costs_no_record(tmp_path):
    lines = LOG.splitlines(keepends=True)
    run = imported(
        tmp_path, "".join(f"step {n}: loss 0.5\n{line}" for n, line in enumerate(lines)) + "\tat x\n"
    )
    assert (len(run.graphs), len(run.breaks), len(run.recompiles)) == (2, 1, 1)
    assert f"left out {len(lines) + 1} lines of other output" in messages(run, "log-damaged")[0]
    assert run.meta["status"] == "complete"


def test_a_payload_with_a_wrong_digest_is_left_out_and_counted(tmp_path):
    run = imported(tmp_path, LOG.replace("y.sin()", "y.cos()", 1))
    assert "1 payload whose MD5 digest is wrong" in messages(run, "log-damaged")[0]
    assert run.graphs["nodes"].isna().tolist() == [True, False] and "y.sin()" in run.code("g1.s0")
    with pytest.raises(wb.WorkbenchError, match="holds no code"):
        run.code("g0.s0")


@pytest.mark.parametrize("last", ["V0718 15:3", '"dynamo_start": {"st', "class GraphMo", "return (y,)\n\t\n"])
def test_a_log_that_is_cut_keeps_the_compiles_before_the_cut(tmp_path, last):
    run = imported(tmp_path, LOG[: LOG.index(last, len(FIRST)) + len(last)])
    assert run.frames["outcome"][0] == "compiled" and set(run.frames["outcome"][1:]) <= {"unfinished"}
    assert len(run.breaks) == 1 and run.frames["compile_s"].sum() == 1.5
    assert run.meta["status"] == "incomplete" and len(messages(run, "log-partial")) == 1
    assert not messages(run, "log-damaged") and not messages(run, "incomplete")


def test_a_compressed_stream_that_is_cut_says_so(tmp_path):
    run = imported(tmp_path, gzip.compress(LOG.encode())[:-30])
    assert "the gzip stream is cut short" in messages(run, "log-partial")[0]


def test_pythons_nan_and_lone_surrogates_dont_cost_the_record(tmp_path):
    run = imported(tmp_path, compiled(co_name="f\udc80", gc_time_us=float("nan")))
    assert run.frames[["function", "compile_s"]].values.tolist() == [["f?", 1.5]]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "the file is empty"),
        ("V0718 15:30:01.875000 7 torch/_dynamo/guards.py:1] [0/1] Recompiling", "TORCH_LOGS"),
        (LOG + record("other", json.loads("[" * 100 + "]" * 100)), "nested more than 100 levels"),
        (LOG + artifact("large", "x\n" * 2**20), "longer than 1 MiB"),
    ],
    ids=["empty", "other", "deep", "large"],
)
def test_what_cant_be_read_is_refused_and_nothing_is_stored(tmp_path, store, monkeypatch, text, why):
    monkeypatch.setattr(records, "RECORD_BYTES", 2**20)
    with pytest.raises(wb.WorkbenchError, match=rf"job\.log: .*{why}"):
        imported(tmp_path, text)
    assert not store.exists() or not list(store.iterdir())


def test_an_endless_line_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(records, "RECORD_BYTES", 2**20)
    with pytest.raises(UnreadableError):
        list(records.read(iter(lambda: b"x" * 2**16, None), Damage()))


ODD_VALUES = [None, -1, 2**70, 1e308, "", "x/y", "\0", "[" * 50, [], [[]], [None], {}, {"a": 1}, True]


def with_odd_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    value[key] = with_odd_value(value[key], rng)
    return value


def mutated(text, rng):
    """Changes a byte range, a value of a record's JSON, the order of records, or a payload and its digest."""
    blocks = [f"V0718{block}" for block in text.split("V0718")[1:]]
    for _ in range(rng.randint(1, 4)):
        head, _, lines = blocks[n := rng.randrange(len(blocks))].partition("\n")
        prefix, _, envelope = head.partition("] ")
        start, kind = rng.randrange(len(blocks[n])), rng.randrange(4)
        try:
            content = dict(json.loads(envelope))
        except (ValueError, TypeError):
            continue
        if kind == 0:
            blocks[n] = blocks[n][:start] + rng.choice('\n\t"{]\0é') + blocks[n][start + rng.randrange(20) :]
        elif kind == 1:
            blocks[n] = f"{prefix}] {json.dumps(with_odd_value(content, rng))}\n{lines}"
        elif kind == 2:
            blocks.insert(rng.randrange(len(blocks)), blocks[n] if rng.random() < 0.5 else blocks.pop(n))
        elif content.pop("has_payload", None) and content:
            payload = lines[1:-1].replace("\n\t", "\n")
            start = rng.randrange(len(payload) + 1)
            payload = (
                payload[:start]
                + rng.choice(["", "9" * 30, "\n\n", "'"])
                + payload[start + rng.randrange(40) :]
            )
            blocks[n] = record(name := next(iter(content)), content.pop(name), payload, **content)
    return "".join(blocks)


class NoWriter:
    def write_code(self, subgraph, backend, text):
        text.encode()


def test_no_mutation_crashes_the_reader_or_passes_off_an_altered_payload():
    lookup = {"cache_status_detailed": "full_miss", "components": ["[a] gm: x"]}
    failure = {"fail_type": "BackendCompilerFailed", "fail_reason": "backend='b' raised:\nOSError: no"}
    text = LOG + compiled("1/0", artifacts=[("fx_graph_cache_miss", lookup)], **failure)
    for seed in range(300):
        found, damage = read(mutated(text, random.Random(seed)))
        lost = [each for each in found if each.envelope.has_payload is not None and each.payload is None]
        assert len(lost) - damage.failed_digests in ((0, 1) if damage.cut else (0,)), seed
        built = RankTables(NoWriter(), compiles.processes_in(found))
        if seed % 20 == 0:
            assert built.tables([])["frames"]["outcome"].notna().all()
