"""The tables of a run. Columns may be added here, never renamed or removed: see docs/format.md."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow

Status = Literal["ok", "mismatch", "failed", "oom", "unavailable", "skipped"]
Severity = Literal["error", "warning", "info"]
SearchResult = Literal["found", "not-separable", "out-of-time", "any-graph", "not-repeated", "outside-graphs"]
DYNAMIC_SIZES_ERROR = "it can't handle this graph's dynamic sizes"
"""Starts the `error` of a backend that fails on a symbol such as ``s72``."""
CHECKS = (
    "unchecked",
    "partial",
    "far-from-eager",
    "statistical",
    "eager-only",
    "rounding",
    "elementwise",
    "reference",
)
"""The values of the column `check`, weakest first."""
STEP_PHASES = ("data", "forward", "backward", "optimizer", "compile", "other")
OBSERVED = "observed"
"""The backend under which `events`, `ops`, `steps` and `memory` hold the real job."""

# Counts and sizes that may be unmeasured are floats, so that missing is NaN in every numeric column
# and `table.peak_bytes > 0` never raises. A float holds byte counts exactly up to 9 PB.
_TEXT, _COUNT, _NUMBER, _FLAG = "text", "Int64", "float64", "boolean"


def _columns(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


_SOURCE = {"file": _TEXT, "line": _COUNT}
_COMPARISON = {
    **_columns(_NUMBER, "ratio ratio_low ratio_high"),
    "verdict": _TEXT,
    **_columns(_NUMBER, "compile_s peak_bytes"),
    "compile_cached": _FLAG,
    "check": _TEXT,
    "rounds": _COUNT,
}

_TABLES: dict[str, dict[str, str]] = {
    "graphs": {**_columns(_TEXT, "graph function"), **_SOURCE, **_columns(_COUNT, "calls nodes")},
    "subgraphs": {
        **_columns(_TEXT, "graph subgraph label reason shapes"),
        **_columns(_COUNT, "calls backward_calls nodes"),
        **_columns(_TEXT, "fingerprint measured_as ambient"),
        **_SOURCE,
    },
    "timings": {
        **_columns(_TEXT, "graph subgraph backend phase status error"),
        **_columns(_NUMBER, "max_error relative_error median_us kernel_us spread_us"),
        **_COMPARISON,
    },
    "totals": {
        **_columns(_TEXT, "backend status error basis"),
        **_columns(_NUMBER, "step_us parts_us kernel_us"),
        **_COMPARISON,
        **_columns(_NUMBER, "max_error relative_error predicted_peak_bytes prediction_error items_per_s"),
        "metric": _NUMBER,
        **_columns(_TEXT, "precision dropped"),
    },
    "contrasts": {
        **_columns(_TEXT, "kind graph backend against phase status error"),
        **_columns(_NUMBER, "median_us against_us ratio ratio_low ratio_high"),
        "verdict": _TEXT,
        **_columns(_NUMBER, "peak_bytes against_peak_bytes"),
    },
    "breakdown": {**_columns(_TEXT, "backend basis part detail"), **_columns(_NUMBER, "time_us share")},
    "faults": {
        **_columns(_TEXT, "backend status result graph subgraph phase node target module"),
        **_SOURCE,
        **_columns(_TEXT, "stage stage_detail error caller_file"),
        **_columns(_NUMBER, "max_error relative_error search_s"),
        **_columns(_COUNT, "caller_line compiles"),
    },
    "breaks": {
        **_SOURCE,
        **_columns(_TEXT, "reason detail code"),
        "hits": _COUNT,
        "cost_us": _NUMBER,
        **_columns(_TEXT, "cause summary skipped library caller_file"),
        "caller_line": _COUNT,
        **_columns(_TEXT, "subject enclosure"),
        "share": _NUMBER,
    },
    "recompiles": {
        **_columns(_TEXT, "function guard"),
        "limit_hit": _FLAG,
        "compile_s": _NUMBER,
        **_SOURCE,
        **_columns(_TEXT, "cause summary argument old new"),
        "eager_calls": _COUNT,
        "library": _TEXT,
        "observed": _FLAG,
        **_columns(_TEXT, "changed_by compile_id"),
    },
    "cures": {
        **_columns(_TEXT, "code cause"),
        **_SOURCE,
        **_columns(_TEXT, "setting outcome error"),
        **_columns(_COUNT, "graphs_before graphs_after breaks_before breaks_after"),
        **_columns(_COUNT, "recompiles_before recompiles_after"),
        "backend": _TEXT,
        **_columns(_NUMBER, "ratio ratio_low ratio_high"),
        "verdict": _TEXT,
    },
    "observed": {
        "step": _COUNT,
        **dict.fromkeys(("wall_us", *(f"{phase}_us" for phase in STEP_PHASES)), _NUMBER),
        **_columns(_NUMBER, "peak_bytes end_bytes gc_us"),
        "calls": _COUNT,
        "profiled": _FLAG,
    },
    "events": {
        "backend": _TEXT,
        **_columns(_COUNT, "event parent"),
        **_columns(_TEXT, "kind name"),
        **_columns(_NUMBER, "start_us duration_us self_us"),
        **_columns(_COUNT, "calls step"),
        **_columns(_TEXT, "device thread stream op ranges subgraph phase nodes module"),
        **_SOURCE,
        "size_bytes": _NUMBER,
    },
    "repeats": {
        "backend": _TEXT,
        **_columns(_COUNT, "step event parent"),
        **_columns(_TEXT, "kind name device subgraph phase nodes"),
        "self_us": _NUMBER,
    },
    "ops": {
        **_columns(_TEXT, "backend kind name"),
        "calls": _COUNT,
        **_columns(_NUMBER, "total_us self_us device_us size_bytes"),
    },
    "steps": {
        "backend": _TEXT,
        "step": _COUNT,
        "device": _TEXT,
        **_columns(_NUMBER, "start_us duration_us data_loading_us window_us compute_us communication_us"),
        **_columns(_NUMBER, "copy_us overlap_us exposed_communication_us idle_us"),
        "is_remnant": _FLAG,
    },
    "idle": {
        "backend": _TEXT,
        "step": _COUNT,
        **_columns(_TEXT, "device cause name op annotation"),
        **_SOURCE,
        **_columns(_NUMBER, "idle_us short_gaps_us wait_us"),
    },
    "memory": {
        **_columns(_TEXT, "backend source device"),
        "time_us": _NUMBER,
        "allocation": _COUNT,
        **_columns(_NUMBER, "size_bytes allocated_bytes reserved_bytes"),
        **_columns(_TEXT, "category module"),
        **_SOURCE,
        "frames": _TEXT,
    },
    "segments": {
        **_columns(_TEXT, "device stream pool"),
        **_columns(_NUMBER, "reserved_bytes allocated_bytes requested_bytes free_bytes largest_free_bytes"),
    },
    "nodes": {
        **_columns(_TEXT, "graph subgraph node target module"),
        **_SOURCE,
        **_columns(_NUMBER, "fwd_flops bwd_flops fwd_us bwd_us"),
        **_columns(_NUMBER, "fwd_in_bytes fwd_tmp_bytes fwd_out_bytes bwd_tmp_bytes bwd_out_bytes"),
        **_columns(_NUMBER, "fwd_moved_bytes bwd_moved_bytes fwd_masked_flops bwd_masked_flops"),
        "uncounted": _TEXT,
    },
    "callers": {**_columns(_TEXT, "graph node"), "depth": _COUNT, **_SOURCE},
    "edges": {
        **_columns(_TEXT, "graph subgraph source target shape dtype"),
        "size_bytes": _NUMBER,
        **_columns(_TEXT, "kind source_subgraph argument"),
    },
    "optimizers": {
        "optimizer": _TEXT,
        **_columns(_COUNT, "parameters elements"),
        **_columns(_NUMBER, "parameter_bytes state_bytes adamw_state_bytes"),
    },
    "ranks": {
        **_columns(_TEXT, "host device status activity"),
        **_columns(_COUNT, "graphs subgraphs"),
        **_columns(_TEXT, "program backend"),
        **_columns(_NUMBER, "step_us communication_us own_us own_low_us own_high_us peak_bytes"),
        "steps": _COUNT,
        **_columns(_NUMBER, "data_loading_us compute_us exposed_communication_us idle_us"),
        "trace_file": _TEXT,
    },
    "compiles": {
        **_columns(_TEXT, "scope backend graph subgraph function"),
        **_SOURCE,
        "phase": _TEXT,
        "compile_s": _NUMBER,
    },
    "frames": {
        **_columns(_TEXT, "compile_id function"),
        **_SOURCE,
        **_columns(_TEXT, "graph outcome error program collectives"),
        "is_recompile": _FLAG,
        **_columns(_COUNT, "restarts triton_kernels"),
        **_columns(_NUMBER, "compile_s backward_s autotune_s"),
    },
    "caches": {
        **_columns(_TEXT, "compile_id function"),
        **_SOURCE,
        **_columns(_TEXT, "graph cache result reason"),
        "saved_s": _NUMBER,
    },
    "sources": {**_SOURCE, **_columns(_TEXT, "text function")},
    "findings": {
        **_columns(_TEXT, "code severity message fix"),
        **_SOURCE,
        **_columns(_NUMBER, "cost_us cost_once_s cost_bytes"),
    },
}
_TABLES["sweep"] = _TABLES["totals"]  # It also has a column for each swept name, before these.
TABLES = {name: {**columns, "rank_id": _COUNT} for name, columns in _TABLES.items()}


@dataclass(frozen=True)
class Finding:
    """A row of the `findings` table: something that the user should know or do."""

    code: str
    severity: Severity
    message: str
    fix: str | None = None
    file: str | None = None
    line: int | None = None
    cost_us: float | None = None
    """The time that it takes in each step."""
    cost_once_s: float | None = None
    """The time that it took apart from the usual steps, as a recompile does."""
    cost_bytes: float | None = None
    """The memory that it holds. For `memory-growth`, this is what each step adds."""


def fault_key(subgraph: str, backend: str, status: str) -> str:
    """The name under which a run keeps the blueprint and the inputs of a fault's nodes."""
    return f"{subgraph} {status} under {backend}"


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Removes duplicate findings, and sorts the rest with the most severe first."""
    return sorted(dict.fromkeys(findings), key=lambda finding: get_args(Severity).index(finding.severity))


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    names = [field.name for field in dataclasses.fields(Finding)]  # A subclass may have more.
    return make_table("findings", ({name: getattr(each, name) for name in names} for each in findings))


def make_table(name: str, rows: Iterable[Mapping[str, Any]] = ()) -> pd.DataFrame:
    """Builds the table `name` from rows, which may leave columns out."""
    import numpy as np
    import pandas as pd

    rows = [{"rank_id": 0, **row} for row in rows]
    if unknown := set().union(*rows) - set(TABLES[name]):
        raise KeyError(f"The table {name} has no column {sorted(unknown)}")
    # Building column by column is several times faster than converting a frame, and a run builds hundreds of
    # tables.
    columns: dict[str, Any] = {}
    for column, kind in _types(name).items():
        values = np.fromiter((row.get(column) for row in rows), object, len(rows))
        if kind == np.float64:
            values[pd.isna(values)] = np.nan
        columns[column] = values.astype(kind) if isinstance(kind, np.dtype) else pd.array(values, kind)
    return pd.DataFrame(columns, copy=False)


@functools.cache
def _types(name: str) -> dict[str, Any]:
    import pandas as pd

    text = "str" if int(pd.__version__.split(".")[0]) >= 3 else "object"
    kinds = {column: text if kind == _TEXT else kind for column, kind in TABLES[name].items()}
    return {column: pd.api.types.pandas_dtype(kind) for column, kind in kinds.items()}


def text_columns(name: str) -> list[str]:
    return [column for column, kind in TABLES[name].items() if kind == _TEXT]


def conform(name: str, frame: pd.DataFrame) -> pd.DataFrame:
    """Returns `frame` with all the columns of the table `name`, in order and with the right types.

    Absent columns are filled with missing values.
    """
    types = _types(name)
    swept = [column for column in frame.columns if column not in types] if name == "sweep" else []
    frame = frame.reindex(columns=[*swept, *types])
    wrong = {
        column: types[str(column)]
        for column, kind in frame.dtypes.items()
        if kind != types.get(str(column), kind)
    }
    return frame.astype(wrong) if wrong else frame


def to_arrow(name: str, frame: pd.DataFrame) -> pyarrow.Table:
    """Like `conform`, but returns an Arrow table that stores each distinct string once."""
    import pyarrow

    text = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
    types = {_TEXT: text, _COUNT: pyarrow.int64(), _NUMBER: pyarrow.float64(), _FLAG: pyarrow.bool_()}
    return pyarrow.table(
        {
            column: pyarrow.array(frame[column]).cast(types[kind])
            if column in frame and frame[column].notna().any()
            else pyarrow.nulls(len(frame), types[kind])
            for column, kind in TABLES[name].items()
        }
    )


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Returns a table's rows as plain Python values, with None for missing values."""
    names = frame.columns.tolist()
    rows = frame.to_numpy(object, na_value=None).tolist() if len(frame) else []  # type: ignore[arg-type]
    return [dict(zip(names, row, strict=True)) for row in rows]
