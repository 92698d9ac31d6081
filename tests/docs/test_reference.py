"""The reference names all that is public, and nothing that doesn't exist."""

import ast
import inspect
import re

import pytest
import torch
import typer

import workbench as wb
from tests.docs.pages import PAGES, ROOT, quoted, spans, tables
from tests.models import Tower
from tests.traces import imported, span, step
from workbench import cli
from workbench.analysis import findings
from workbench.analysis.diff import findings as diff_findings
from workbench.commands import run_magics
from workbench.commands.magics import WorkbenchMagics
from workbench.diagnostics import break_causes, recompiles
from workbench.options import FLAGS, SPLITS, Options
from workbench.record.schema import TABLES

REFERENCE = "docs/reference.md"
COMMANDS = typer.main.get_command(cli.app).commands


def entries(heading, page=REFERENCE):
    """Maps each code span in the first column of the heading's first table to the rest of its row."""
    return {entry: row[1:] for row in tables(page, heading)[0] for entry in quoted(row[0])}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def columns_in(text):
    """Returns the column names in a text such as "Some words: a, b (a remark), c."."""
    return set(re.sub(r" \(.*?\)", "", text).split(": ")[-1].rstrip(".").split(", "))


def assert_describes(listed, owner, names):
    """An entry with parentheses must have the parameters, in order and with their defaults."""
    by_name = {entry.removeprefix("wb.").split("(")[0]: entry.partition("(")[2] for entry in listed}
    assert by_name.keys() == set(names)
    for name, written in by_name.items():
        if inspect.isroutine(function := getattr(owner, name)):
            actual = list(inspect.signature(function).parameters.values())
            if "**options" in written:
                actual = [p for p in actual if p.name not in (*FLAGS, "options") or f"{p.name}=" in written]
            said = inspect.signature(eval(f"lambda {written.removesuffix(')')}: None")).parameters.values()
            assert [(p.name, p.default) for p in said if p.name != "options"] == [
                (p.name, p.default) for p in actual
            ], name


@pytest.fixture
def run(tmp_path):
    return imported(tmp_path, [step(1, 0, 100), span("aten::mm", 10, 30)])


def test_the_functions(run):
    assert_describes(entries("Functions"), wb, wb.__all__)
    assert columns_in(entries("Functions")["wb.runs(store=None)"][0]) == set(wb.runs())


def test_the_figures():
    assert_describes(entries("Figures", "docs/views.md"), wb.figures, wb.figures.__all__)


def test_what_a_run_has(run):
    assert_describes(entries("Runs"), run, public(run) - TABLES.keys())
    assert columns_in(entries("Runs")["best_backends()"][0]) == set(run.best_backends())


def test_what_a_diff_has(run):
    diff = wb.diff(run, run)
    listed = {quoted(name)[0]: columns_in(columns) for name, _, columns in tables(REFERENCE, "Diffs")[1]}
    assert_describes([*entries("Diffs"), *listed], diff, public(diff))
    assert listed == {name: set(getattr(diff, name)) for name in listed}


def test_what_a_comparison_has(run):
    comparison = wb.compare([run])
    assert_describes(entries("Comparisons"), comparison, public(comparison))
    assert columns_in(entries("Comparisons")["table"][0]) == set(comparison.table)


def test_what_a_plan_has():
    plan = wb.plan_checkpoints(Tower(layers=1), torch.ones(3, 4), slots=10)
    assert_describes(entries("Plans"), plan, public(plan))
    assert columns_in(entries("Plans")["frontier"][0]) == set(plan.frontier)


def test_the_options_and_their_defaults():
    listed = entries("Options")
    assert listed.keys() == FLAGS.keys()
    for name, (default, _) in listed.items():
        is_literal = re.fullmatch("`[^`]+`", default)
        assert getattr(Options(), name) == (ast.literal_eval(default[1:-1]) if is_literal else None), name


def flags_in(usage):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))


def flags_of(options):
    """Returns the options' flags. For a switch, that is only the spelling that changes its default."""
    return {flag for o in options for flag in (o.default and o.secondary_opts) or o.opts if flag[0] == "-"}


def test_the_commands_and_their_flags():
    profiling = {flag.spelling for flag in FLAGS.values()} - {"--loss"}
    listed = {
        usage.split()[1]: flags_in(usage) | (profiling if "[options]" in usage else set())
        for usage in entries("Commands")
    }
    for name in listed.keys() - {"doctor"}:
        listed[name].add("--store")
    assert listed == {name: flags_of(command.params) for name, command in COMMANDS.items()}


def test_the_magics():
    assert {usage.split()[0] for usage in entries("Magics")} == {
        sign + name
        for family in (WorkbenchMagics, run_magics.RunMagics)
        for sign, kind in (("%", "line"), ("%%", "cell"))
        for name in family.magics[kind]
    }


@pytest.mark.parametrize("name", run_magics.RunMagics.magics["line"])
def test_the_flags_of_a_magic_for_stored_runs(name, monkeypatch):
    def read(parser, line):
        raise LookupError({flag for action in parser._actions for flag in action.option_strings})

    monkeypatch.setattr(run_magics._Parser, "read", read)
    with pytest.raises(LookupError) as raised:
        getattr(run_magics.RunMagics, name)(None, "")
    (usage,) = (usage for usage in entries("Magics") if usage.split()[0] == f"%{name}")
    assert flags_in(usage) | {"--store"} == raised.value.args[0] - {"--source"}


def sources():
    return {path: path.read_text(encoding="utf-8") for path in ROOT.glob("workbench/**/*.py")}


def test_the_environment_variables():
    read = {name for text in sources().values() for name in re.findall(r'"(WORKBENCH_\w+)"', text)}
    assert entries("Environment variables").keys() == read


def test_the_tables_and_their_columns():
    shared = re.search(r"The comparison columns are ([^.]+)", (ROOT / REFERENCE).read_text(encoding="utf-8"))
    listed = {
        name: columns_in(columns.replace("and the comparison columns", " ".join(shared[1].split())))
        for name, (_, columns) in entries("Tables").items()
    }
    assert listed == {name: columns.keys() - {"rank_id"} for name, columns in TABLES.items()}


def codes_made_in(texts):
    """Returns the codes that the source texts pass to `Finding` as a literal first argument."""
    return {code for text in texts for code in re.findall(r'\bFinding\(\s*"([\w-]+)"', text)}


def test_the_findings_of_a_run():
    texts = (text for path, text in sources().items() if path.parent.name != "diff")
    by_status = {f"backend-{status}" for status in findings._FAILURES}
    assert entries("Findings").keys() == codes_made_in(texts) | by_status


def test_the_findings_of_a_diff():
    source = "".join(text for path, text in sources().items() if path.parent.name == "diff")
    computed = {*diff_findings._CODES.values(), *diff_findings._CAUSES.values()}
    computed |= {*re.findall(r'"(nodes-\w+)"', source), "break-added", "break-removed"}
    assert entries("Findings of a diff").keys() == codes_made_in([source]) | computed


def test_the_splits_and_the_causes_of_breaks_and_recompiles():
    def causes(heading):
        return {cause for row in tables("docs/compiles.md", heading)[1] for cause in quoted(row[0])}

    assert {name.strip('"') for name in entries("Choose the subgraphs", "docs/profiling.md")} == set(SPLITS)
    assert causes("Graph breaks") == {*break_causes.CAUSES, "other"}
    assert causes("Recompiles") == recompiles._SUMMARIES.keys()


def test_the_names_in_running_text_exist(run):
    """No other test would notice a wrong name in inline code, because only code blocks are run."""
    known = {
        "wb.": wb.__all__,
        "wb.figures.": wb.figures.__all__,
        "run.": public(run),
        "workbench ": COMMANDS,
    }
    unknown = [
        (page, owner + name)
        for page in PAGES
        for inline in spans(page)
        if inline.type == "code_inline"
        for owner, names in known.items()
        for name in re.findall(rf"(?<![\w./%-]){re.escape(owner)}(\w+)", inline.content)
        if name not in names
    ]
    assert unknown == []
