import json
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import workbench as wb
from tests.models import finding
from tests.reports import Report
from tests.traces import by_name, kernel, span, step, text_of
from workbench import cli
from workbench.record import folder as layout
from workbench.views import terminal
from workbench.views.pages.first_page import first_page
from workbench.views.pages.site import Site

RANKS, STRAGGLER = 4, 3


def write_job(folder, ranks=RANKS):
    """In each of two steps of 100 µs, the straggler computes for 80 µs, and the others wait for it."""
    folder.mkdir()
    for rank in range(ranks):
        compute_us = 80 if rank == STRAGGLER else 20 + rank
        events = [span(f"op of rank {rank}", 1, 5), span(f"op of rank {rank}", 101, 5)]
        for start_us in (0, 100):
            events += [step(start_us // 100, start_us, 100), kernel("gemm", start_us, compute_us)]
            events.append(kernel("ncclKernel_AllReduce", start_us + compute_us, 90 - compute_us))
        info = {"distributedInfo": {"rank": rank, "world_size": ranks}, "host_name": f"secret{rank // 2}"}
        (folder / f"private{rank}.json").write_text(text_of(events, **info))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many ranks")
    return wb.import_trace(write_job(folder / "job"), store=folder / "the user's store")


@pytest.fixture
def two_in_a_report(monkeypatch):
    monkeypatch.setattr("workbench.views.pages.ranks.MOST_IN_A_TIMELINE", 2)
    monkeypatch.setattr("workbench.views.pages.ranks._MOST_IN_A_REPORT", 1)
    monkeypatch.setattr("workbench.views.pages.diff._MOST_RANKS_IN_A_REPORT", 2)


def blocks_of(documents, kind):
    views = (view for view in documents.values() if isinstance(view, list))
    return [block for view in views for block in view if block["type"] == kind]


def test_each_rank_has_a_row_with_its_own_figures(run):
    ranks = run.ranks
    assert ranks.rank_id.tolist() == [0, 1, 2, 3]
    assert (ranks.steps.tolist(), ranks.step_us.tolist()) == ([2] * 4, [100] * 4)
    assert ranks.compute_us.tolist() == [20, 21, 22, 80]
    assert ranks.communication_us.tolist() == ranks.exposed_communication_us.tolist() == [70, 69, 68, 10]
    assert ranks.idle_us.tolist() == [10] * 4
    assert ranks.trace_file.tolist() == [f"private{rank}.json" for rank in range(4)]
    assert ranks.host.tolist() == ["secret0", "secret0", "secret1", "secret1"]


def test_one_rank_opens_as_a_run_with_its_own_findings(run):
    waiting, straggler = run.rank(1), run.rank(STRAGGLER)
    assert set(waiting.events.rank_id) == {1}
    assert by_name(waiting.ops, "self_us")["gemm"] == 42
    assert "69% of the time" in finding(waiting, "exposed-communication").message
    assert "straggler" not in set(waiting.findings.code)
    assert {"straggler", "exposed-communication"} & set(straggler.findings.code) == {"straggler"}
    assert by_name(wb.diff(waiting, straggler).ops, "delta_us")["gemm"] == 160 - 42
    with pytest.raises(wb.WorkbenchError, match="Unknown rank"):
        run.rank(4)


def test_a_file_that_is_cut_short_marks_only_its_rank_and_is_not_taken_for_the_straggler(tmp_path):
    cut = write_job(tmp_path / "job") / "private1.json"
    trace = json.loads(cut.read_text())
    text = json.dumps({"distributedInfo": trace["distributedInfo"], "traceEvents": trace["traceEvents"]})
    cut.write_text(text[: text.index("nccl")])
    run = wb.import_trace(tmp_path / "job")
    assert run.ranks.status.tolist() == ["complete", "incomplete", "complete", "complete"]
    assert [run.rank(rank).meta["status"] for rank in (0, 1)] == ["complete", "incomplete"]
    assert (finding(run, "straggler").rank_id, finding(run, "trace-partial").rank_id) == (STRAGGLER, 1)
    assert "in collectives" in finding(run, "straggler").message


def test_the_summary_says_once_what_holds_for_many_files(run):
    assert (run.findings.code == "unlinked-kernels").sum() == RANKS
    text = " ".join(terminal.summary_text(run).split())
    assert text.count("can't be linked") == 1
    assert "for ranks 1, 2 and 3" in text


def test_the_widget_opens_every_rank_from_the_overview(run):
    site = Site(is_live=True)
    tabs = dict(json.loads(site.document(first_page(site, run)))["tabs"])
    (table,) = (block for block in json.loads(site.document(tabs["Summary"])) if "links" in block)
    pages = [json.loads(site.document(link["address"])) for link in table["links"]]
    assert [page["scope"]["rank_id"] for page in pages] == [0, 1, 2, 3]


@pytest.mark.usefixtures("two_in_a_report")
def test_a_report_reads_one_rank_at_a_time_and_its_command_gives_a_rank_that_it_leaves_out(
    run, tmp_path, monkeypatch
):
    read_table, ranks_read = layout.read_table, []

    def counting(folder, name, *rank_id):
        table = read_table(folder, name, *rank_id)
        ranks_read.extend([table.rank_id.nunique()] if name == "events" else [])
        return table

    monkeypatch.setattr(layout, "read_table", counting)
    monkeypatch.chdir(tmp_path)
    documents = Report(wb.Run(run.path).to_html("all.html")).documents
    assert set(ranks_read) == {1}
    (table,) = (block for block in blocks_of(documents, "table") if "links" in block)
    assert [link["text"] for link in table["links"]] == ["Open", "--rank 1", "--rank 2", "Open"]
    (command,) = blocks_of(documents, "command")
    assert CliRunner().invoke(cli.app, shlex.split(command["text"])[1:]).exit_code == 0
    own = Report(tmp_path / "rank-1.html").everything
    assert "op of rank 1" in own and "op of rank 0" not in own


@pytest.mark.slow
@pytest.mark.usefixtures("two_in_a_report")
def test_a_report_without_source_names_no_host_file_or_store(run, tmp_path):
    report = Report(run.to_html(tmp_path / "all.html", source=False))
    assert not any(word in report.everything for word in ("secret0", "private0", "user's store"))
    (command,) = blocks_of(report.documents, "command")
    assert command["text"] == f"workbench report {run.id} --rank 1 --no-source -o rank-1.html"


@pytest.mark.slow
@pytest.mark.usefixtures("two_in_a_report")
def test_a_profiled_run_has_a_row_for_each_of_many_ranks_and_a_command_that_works(tmp_path, monkeypatch):
    stored = next((Path(__file__).parents[2] / "record" / "format_2").iterdir())
    folder = Path(shutil.copytree(stored, tmp_path / "run"))

    def edit(path, change):
        path.write_text(json.dumps(change(json.loads(path.read_text()))))

    for rank in range(2, 18):
        part = Path(shutil.copytree(folder / "ranks" / "0", folder / "ranks" / str(rank)))
        edit(part / "manifest.json", lambda old, n=rank: {**old, "meta": {**old["meta"], "rank_id": n}})
    edit(folder / "manifest.json", lambda old: {**old, "parts": list(range(18))})
    monkeypatch.chdir(tmp_path)
    documents = Report(wb.Run(folder).to_html("all.html")).documents
    (table,) = (block for block in blocks_of(documents, "table") if "links" in block)
    assert [link["text"] for link in table["links"]] == ["Shown here", *(f"--rank {n}" for n in range(1, 18))]
    (command,) = blocks_of(documents, "command")
    assert CliRunner().invoke(cli.app, shlex.split(command["text"])[1:]).exit_code == 0
    assert "Rank 1 of" in Report(tmp_path / "rank-1.html").text
