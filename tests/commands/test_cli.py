import json
import sys

import pytest
import torch

import workbench as wb
from tests.models import assert_all_ok
from tests.traces import span, step, text_of
from workbench import cli

SCRIPT = """
import sys, torch
from helper import WIDTH
if __name__ == "__main__":
    print("arguments:", sys.argv[1:])
    torch.nn.Linear(WIDTH, 2)(torch.ones(1, WIDTH)).sum().backward()
    sys.exit(int(sys.argv[-1]))
"""


@pytest.fixture
def workbench(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "train.py").write_text(SCRIPT, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "my code" / "helper.py").write_text("WIDTH = 3")

    def call(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["workbench", *words])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        out, err = capsys.readouterr()
        assert exit.value.code == code, err
        return out + err

    return call


@pytest.mark.slow
def test_demo_prints_the_comparison_and_writes_a_report(workbench, tmp_path):
    text = workbench("demo", "--backends", "eager,aot_eager", "--no-end-to-end")
    run = wb.load("demo")
    assert_all_ok(run)
    assert run.meta["headline"] in text
    assert "blocks.0 ×4" in text
    assert run.id in (tmp_path / "workbench-demo.html").read_text()


def test_run_then_list_show_and_report(workbench, tmp_path):
    name = "[bold]my/run[/bold]"
    text = workbench("run", "my code/train.py", "--backends", "eager", "--name", name, "--", "--lr", "0")
    assert text.count("arguments: ['--lr', '0']") == 1
    run = wb.load(name)
    assert run.timings.phase.tolist() == ["forward", "backward"]

    assert name in workbench("list")
    assert "Unsplit graphs" in workbench("show", run.id)
    workbench("report", name)
    workbench("report", name, "-o", "out/bare.html", "--no-source")
    assert "train.py" in (tmp_path / "bold-my-run-bold.html").read_text()
    assert "train.py" not in (tmp_path / "out" / "bare.html").read_text()


def test_a_script_that_fails_passes_on_its_exit_code(workbench):
    workbench("run", "my code/train.py", "3", code=3)
    assert wb.runs().status.tolist() == ["incomplete"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "my code/train.py", "--backends", "eagre"], "Did you mean 'eager'"),
        (["demo", "--backend", "eager"], "--backends"),
        (["run", "absent.py"], "absent.py"),
        (["run", "-m", "absent.job"], "absent"),
        (["run", "my code"], "is a folder"),
        (["run", "my code/train.py", "--steps", "3:1"], "3:1"),
        (["check", "a", "b", "--require", "memroy"], "Did you mean 'memory'"),
        (["check", "a", "--max-peak", "a lot"], "a lot"),
        (["show", "nothing"], "holds no runs"),
    ],
)
def test_bad_input_is_one_clear_error(workbench, words, message):
    text = workbench(*words, code=2)
    assert message in text
    assert "arguments:" not in text


def test_an_empty_store_says_so(workbench):
    assert "No runs in" in workbench("list")


def test_import_and_diff_take_trace_files(workbench, tmp_path):
    for name, time_us in (("a b.json", 10), ("b.json", 40)):
        (tmp_path / name).write_text(text_of([step(1, 0, 50), span("[red]</script><a href=x>", 1, time_us)]))
    assert "A step takes 50.0 µs" in workbench("import", "a b.json", "--html", "run.html")
    text = workbench("diff", "a b", "b.json", "--html", "diff.html")
    assert "`[red]</script><a href=x>` is slower by 30.0 µs" in text
    for page in ("run.html", "diff.html"):
        html = (tmp_path / page).read_text()
        assert "[red]&lt;/script&gt;&lt;a href=x&gt;" in html and "<a href=x>" not in html
    assert "No such file" in workbench("import", "c.json", code=2)


def test_check_exits_by_its_verdict_and_keeps_names_as_text(workbench, tmp_path):
    for name, time_us in (("a|<b>", 50), ("slow", 60)):
        (tmp_path / "t.json").write_text(text_of([step(1, 0, time_us), span("aten::mm", 1, 5)]))
        workbench("import", "t.json", "--name", name)
    words = "check", "a|<b>", "slow", "--absolute-time"
    assert "50.0 µs → 60.0 µs (+20.0%)" in workbench(*words, code=1)
    assert r"against a\|\<b\>" in workbench(*words, "--format", "markdown", code=1)
    answer = json.loads(workbench(*words, "--format", "json", "--time-tolerance", "25"))
    assert (answer["passed"], answer["baseline"]["name"], answer["checks"][0]["after"]) == (True, "a|<b>", 60)
    assert "0 or more" in workbench(*words, "--time-tolerance", "-1", code=2)
    assert "Both are the run" in workbench("check", "slow", "slow", code=2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a backend that lacks a GPU")
def test_doctor_says_what_works_and_what_a_backend_lacks(workbench, store):
    lines = workbench("doctor", "--backends", "aot_eager,eager+cudagraph", code=1).splitlines()
    said = {words[0]: " ".join(words[1:]) for words in map(str.split, lines) if words}
    assert said["aot_eager"] == "ok"
    assert said["eager+cudagraph"].startswith("unavailable") and "CUDA" in said["eager+cudagraph"]
    assert not store.exists()
