import gzip
import json

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.models import finding
from tests.traces import by_name, imported, kernel, launch, span, step, text_of
from workbench import importers
from workbench.importers.chrome_trace import limits, scanner
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.parser import parse_trace

EVENTS = [step(1, 0, 100), span("VICTIM", 10, 7, key="a,}"), launch(12, 3), kernel("ядро<int>", 20, 5, 3)]
TEXT = text_of(EVENTS, traceName="t")
SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def stored_json(run):
    return json.loads(gzip.decompress(run.trace_path().read_bytes()))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
        lambda text: json.dumps(json.loads(text), separators=(",", ":"), sort_keys=True).encode(),
        lambda text: b"\n\n " + json.dumps(json.loads(text), indent="\t", separators=(" , ", " : ")).encode(),
    ],
    ids=["bom", "crlf", "utf16", "utf16-no-bom", "gzip-utf16", "two-gzips", "compact", "spacious"],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, save):
    run = imported(tmp_path, save(TEXT))
    pd.testing.assert_frame_equal(run.events, imported(tmp_path, TEXT).events)
    assert not run.findings.code.str.startswith("trace-").any()
    assert stored_json(run) == json.loads(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        (b"VICTIM", b'say "hi", then\nmore', 'say "hi", then\nmore'),
        (b"VICTIM", b"bad\xfe\x02bytes", "bad\ufffd\ufffdbytes"),
        (b"VICTIM", rb"C:\Users\model.py", r"C:\Users\model.py"),
        (b"VICTIM", rb"half \ud800", "half \ufffd"),
        (b'"a,}"', b'"a,}",', "VICTIM"),
        (b'"key"', b', "key"', "VICTIM"),
        (b'"a,}"', b'"a,}", "x": inf, "y": N/A, "z": NaN', "VICTIM"),
        (b'"a,}"', b'[[1, 2] [{"name": 3}]]', "VICTIM"),
    ],
    ids=["quotes", "bytes", "backslashes", "surrogate", "comma-last", "comma-first", "numbers", "nonsense"],
)
@pytest.mark.parametrize("is_last", [False, True])
def test_an_invalid_event_is_repaired_and_keeps_its_timing(tmp_path, old, new, name, is_last):
    events = [*EVENTS[:1], *EVENTS[2:], EVENTS[1]] if is_last else EVENTS
    run = imported(tmp_path, text_of(events, traceName="t").encode().replace(old, new))
    assert by_name(run.events, "duration_us") == {
        "ProfilerStep#1": 100,
        name: 7,
        "cudaLaunchKernel": 1,
        "ядро<int>": 5,
    }
    assert "1 event was repaired." in finding(run, "trace-repaired").message
    assert run.meta["status"] == "complete"
    copy = stored_json(run)
    assert copy["traceName"] == "t"
    assert b"[[" in new or copy["traceEvents"][-1 if is_last else 1]["args"]["key"] == "a,}"


@pytest.mark.parametrize(
    ("old", "new"), [('"ts": 10', '"ts" 10 ]'), ('"dur": 7', '"dur": -7'), ('"ts": 10', '"ts": 1e300')]
)
def test_an_event_past_repair_is_counted_as_dropped(tmp_path, old, new):
    run = imported(tmp_path, TEXT.replace(old, new))
    assert len(run.events) == 3
    assert "1 event was dropped" in finding(run, "trace-repaired").message


def test_invalid_metadata_costs_no_event(tmp_path):
    text = (
        text_of(EVENTS, traceName="PATH").replace("PATH", r"C:\Users\x").replace(": 1,", ': {"a": "b"c"},', 1)
    )
    run = imported(tmp_path, text)
    assert len(run.events) == 4
    assert "2 values were repaired" in finding(run, "trace-repaired").message


MANY = text_of([step(1, 0, 9000), *(span(f"op{n}", 3 * n, 2, number=n * 7919) for n in range(2000))])


@pytest.mark.parametrize("packed", [False, True])
def test_a_cut_file_gives_its_whole_events_and_is_partial_in_diffs_too(tmp_path, packed):
    content = gzip.compress(MANY.encode()) if packed else MANY.encode()
    run = imported(tmp_path, content[: len(content) // 2])
    count = len(run.events) - 1
    assert 800 < count < 1200
    assert by_name(run.events[1:], "duration_us") == {f"op{n}": 2 for n in range(count)}
    assert (run.meta["status"], run.meta["partial"]) == ("incomplete", True)
    assert ("gzip" in finding(run, "trace-partial").message) == packed
    assert len(stored_json(run)["traceEvents"]) == count + 1
    diff = wb.diff(imported(tmp_path, MANY), run)
    assert diff.partial and "partial" in finding(diff, "partial").message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (gzip.compress(b""), "it is empty"),
        (b"\x1f\x8b\x08", "gzip stream is cut short"),
        (b'{"cells": []}', "no traceEvents list.*cells"),
        (b'{"traceEvents": 3}', "no traceEvents list"),
        (b'{"traceEvents": []}', "no timed events"),
        (b"[1, 2, 3]", "no timed events"),
        (b'{"traceEvents": [{"ph": "X", "na', "before the first whole"),
        (b"name,time\n", "isn't JSON"),
        (b"[" * 100_000, "200 levels"),
        (TEXT.replace('"a,}"', "[" * 300 + "]" * 300).encode(), "200 levels"),
        (text_of([span("f", n, 30_000 - 2 * n) for n in range(10_002)]).encode(), "10,000 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_trace_is_refused_by_name_and_cause(tmp_path, store, content, cause):
    with pytest.raises(wb.WorkbenchError, match=f"odd.json: .*{cause}"):
        imported(tmp_path, content, "odd.json")
    assert not store.exists()


@pytest.mark.parametrize(
    ("limit", "value", "content", "cause"),
    [
        ("TEXT_BYTES", 1000, MANY, "GiB of text"),
        ("EVENTS", 1000, MANY, "1,000 events"),
        ("ITEM_BYTES", 2**14, TEXT.replace("VICTIM", "x" * 2**21), "one event or value"),
        ("ANY_EXPANSION_BYTES", 2**14, gzip.compress(b"[" + b"{}," * 2**21), "300 times its size"),
    ],
    ids=["text", "events", "item", "expansion"],
)
def test_past_a_limit_of_size_a_file_is_refused(tmp_path, monkeypatch, limit, value, content, cause):
    monkeypatch.setattr(limits if hasattr(limits, limit) else importers.limits, limit, value)
    with pytest.raises(wb.WorkbenchError, match=f"{cause}.*limit"):
        imported(tmp_path, content)


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"gone\.json: No such file"):
        wb.import_trace(tmp_path / "gone.json")


TRICKY = st.lists(
    st.sampled_from(['}, {"ph": "X"', '"', "\\", ",}", "]", "[" * 90, "nan", "é", "\n", " "])
).map("".join)
NESTED = st.recursive(
    TRICKY,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["ph", "name"]), inner),
    max_leaves=6,
)


@settings(SEEDED, max_examples=80)
@given(
    st.lists(st.tuples(TRICKY, NESTED), min_size=1, max_size=8),
    st.integers(16, 600),
    st.sampled_from([None, 1]),
)
def test_a_valid_file_is_never_reinterpreted(monkeypatch, contents, chunk_bytes, indent):
    monkeypatch.setattr(scanner, "CHUNK_BYTES", chunk_bytes)
    events = [span(name, 2 * n, 1, extra=extra) for n, (name, extra) in enumerate(contents)]
    whole = {"first": {"traceEvents": [span("decoy", 0, 1)]}, "traceEvents": events, "last": contents[0][1]}
    content, copy = json.dumps(whole, indent=indent, ensure_ascii=False).encode(), bytearray()
    chunks = (content[first : first + 7] for first in range(0, len(content), 7))
    trace = parse_trace(chunks, Damage(), copy.extend)
    assert trace.events.name.tolist() == [name for name, _ in contents]
    assert trace.damage == Damage()
    assert json.loads(copy) == whole


PIECES = [
    b'"',
    b",",
    b"{",
    b"}",
    b"[",
    b"]",
    b":",
    b"\\",
    b"\xfe",
    b"\0",
    b"-",
    b"9" * 30,
    b"e999",
    b"null",
    b'"ph":"B",',
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 40), st.sampled_from([b"", *PIECES])), min_size=1, max_size=5
)


@settings(SEEDED, max_examples=150)
@given(EDITS, st.booleans())
def test_any_damage_gives_a_valid_run_or_a_workbench_error(tmp_path, edits, packed):
    content = bytearray(
        text_of(EVENTS, distributedInfo={"rank": 1}, deviceProperties=[{"name": "g"}]).encode()
    )
    content = bytearray(gzip.compress(content, mtime=0)) if packed else content
    for place, length, piece in edits:
        content[int(place * len(content)) : int(place * len(content)) + length] = piece
    try:
        run = imported(tmp_path, bytes(content))
    except wb.WorkbenchError as error:
        assert "trace.json" in str(error)
    else:
        assert 0 < len(run.events) <= len(EVENTS)
        assert (run.events.self_us >= 0).all()
        assert len(stored_json(run)["traceEvents"]) >= len(run.events)
        assert run._repr_html_()
