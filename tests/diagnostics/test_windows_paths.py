import importlib.util
import pathlib
import sys
import sysconfig

import pytest
import torch

from workbench.diagnostics import break_causes, source_lines
from workbench.diagnostics.source_lines import SourceLine
from workbench.views.sheets.memory import owner_columns

LIB = r"C:\Python311\Lib"
SITE = rf"{LIB}\site-packages"
MODULE_CALL = rf"{SITE}\torch\nn\modules\module.py"


@pytest.fixture
def on_windows(monkeypatch):
    """A second copy of `source_lines`, imported as it would be on Windows."""
    monkeypatch.setattr(torch, "__path__", [rf"{SITE}\torch"])
    spec = importlib.util.spec_from_file_location("windows_source_lines", source_lines.__file__)
    module = importlib.util.module_from_spec(spec)
    module.__file__ = r"D:\code\workbench\diagnostics\source_lines.py"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, spec.name, module)
        patch.setattr(pathlib, "Path", pathlib.PureWindowsPath)
        patch.setattr(sysconfig, "get_path", lambda name: LIB)
        spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("file", "is_torch", "is_machinery", "library"),
    [
        (MODULE_CALL, True, True, "torch"),
        (MODULE_CALL.lower(), True, True, "torch"),
        (MODULE_CALL.replace("\\", "/"), True, True, "torch"),
        (rf"{SITE}\torchvision\models\resnet.py", False, False, "torchvision"),
        (rf"{LIB}\contextlib.py", False, True, None),
        (r"D:\code\workbench\compat\patches.py", True, True, None),
        (r"D:\code\workbench\api\run.py", False, True, None),
        (r"D:\code\workbench\demo.py", False, False, None),
        (r"D:\code\workbench-trials\train.py", False, False, None),
    ],
)
def test_files_are_told_apart(on_windows, file, is_torch, is_machinery, library):
    assert on_windows.is_torch_file(file) == is_torch
    assert on_windows.is_machinery(file) == is_machinery
    assert on_windows.library_of(file) == library


def test_the_workbenchs_own_frames_are_found(on_windows):
    assert on_windows.ROUTING_FILE == r"D:\code\workbench\compat\dynamo\routing.py"
    replay = SourceLine(r"D:\code\workbench\watch\sample_tracing.py", 1, "replayed_call")
    users = SourceLine(r"D:\train.py", 1, "step")
    assert on_windows.inside_the_replay([users, replay, users]) == [users]


def test_the_cause_of_a_break_is_found_by_its_files(on_windows):
    def cause(*files, report=""):
        return break_causes.cause_of(report, [SourceLine(file, 1, "f") for file in files])

    ddp = rf"{SITE}\torch\nn\parallel\distributed.py"
    assert (cause(MODULE_CALL, ddp), cause(ddp, MODULE_CALL)) == ("ddp", "other")
    assert cause(rf"{LIB}\logging\__init__.py") == "logging"
    assert cause(report=f"Skipped\nin file `{SITE}\\torch\\optim\\adam.py`") == "optimizer"


def test_an_allocations_callers_are_shown_without_their_folders():
    row = {"category": None, "frames": f"D:\\code\\train.py:3 step\n{MODULE_CALL}:9 _call_impl"}
    shown = [column.text(row) for column in owner_columns() if column.title == "Stack"]
    assert shown == ["train.py:3 step"]
