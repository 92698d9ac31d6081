import pickle

import workbench as wb
from tests.importers.memory_snapshot.test_importer import SNAPSHOT
from tests.traces import imported, span, text_of


def test_a_file_that_is_stored_already_gives_that_run_and_says_so(tmp_path, capsys):
    (tmp_path / "a.pickle").write_bytes(pickle.dumps(SNAPSHOT))
    (tmp_path / "ranks").mkdir()
    for name in ("a.json", "ranks/rank0.json", "ranks/rank1.json"):
        (tmp_path / name).write_text(text_of([span("aten::mm", 1, 5)]))
    for load, name in (
        (wb.import_snapshot, "a.pickle"),
        (wb.import_trace, "a.json"),
        (wb.import_trace, "ranks"),
    ):
        first = load(tmp_path / name)
        assert not capsys.readouterr().err
        assert load(tmp_path / name).id == first.id
        assert f"stored already, as the run {first.id}" in capsys.readouterr().err
    assert len(wb.runs()) == 3


def test_other_content_or_another_name_is_a_new_run_and_a_name_stays_the_newest(tmp_path):
    ids = [imported(tmp_path, [span("aten::mm", 1, time)]).id for time in (5, 6, 5)]
    assert len(set(ids)) == 3 and wb.load("trace").id == ids[2]
    assert wb.import_trace(tmp_path / "trace.json", name="again").id not in ids
