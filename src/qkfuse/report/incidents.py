"""Each post-mortem: the steps before it in full, and the rows at fault."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from qkfuse.doctor import Diagnosis
from qkfuse.errors import InputError
from qkfuse.report.charts import Chart, as_label, as_numbers
from qkfuse.report.layers import layer_names
from qkfuse.rules.incidents import weights_are_damaged
from qkfuse.runlog import Event, Run

Decode = Callable[[list[int]], str]

_MOST_INCIDENTS = 3  # of each run
_MOST_ROWS = 8
_MOST_TOKENS = 2000
_CURVES = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}


def incident_views(runs: Mapping[str, Diagnosis], decode: Decode | None) -> list[Chart]:
    """With `decode`, the rows at fault are shown as text."""
    return [
        _view(label if len(runs) > 1 else "", diagnosis.run, event, decode)
        for label, diagnosis in runs.items()
        if diagnosis.causes
        for event in [event for event in diagnosis.run.events if "incident" in event.data][:_MOST_INCIDENTS]
    ]


def _view(label: str, run: Run, event: Event, decode: Decode | None) -> Chart:
    facts = event.data["incident"]
    window, file = facts["window"], facts.get("batch_file")
    curves = {title: window["scalars"].get(name) for name, title in _CURVES.items()}
    rows = [] if weights_are_damaged(facts) else facts.get("rows") or []  # then any row would have failed
    return {
        "title": f"{label}: step {event.step}" if label else f"Step {event.step}",
        "message": event.message,
        "rows": rows,
        "rank": facts["rank"],
        "micro_batch": facts["micro_batch"],
        "file": file,
        "texts": _texts(run, file, rows, decode) if decode and rows and file else {},
        "steps": window["steps"],
        "curves": {title: as_numbers(np.array(values, float)) for title, values in curves.items() if values},
        **_gradient_growth(window),
    }


def _gradient_growth(window: Mapping[str, Any]) -> Chart:
    """Each layer's gradient norm as a multiple of its median, which shows the one that moved first."""
    names = layer_names(window["paths"])
    squares = {name: np.zeros(len(window["steps"])) for name in names.values()}
    with np.errstate(all="ignore"):
        for path, norms in zip(window["paths"], np.array(window["grad_norms"], float).T, strict=True):
            squares[names[path]] += norms**2
        usual = {name: row[np.isfinite(row) & (row > 0)] for name, row in squares.items()}
        ratios = {name: np.sqrt(squares[name] / np.median(row)) for name, row in usual.items() if len(row)}
    return {"layers": list(map(as_label, ratios)), "z": list(map(as_numbers, ratios.values()))}


def _texts(run: Run, file: str, rows: list[int], decode: Decode) -> dict[int, str]:
    """Row number -> its text. The tokens are `input_ids`, or else the model's first table of integers."""
    path = Path(run.source).with_name(Path(file).name)
    try:
        with np.load(path, allow_pickle=False) as saved:
            arrays = (saved[name] for name in sorted(saved.files, key=lambda name: name != "input_ids"))
            tokens = next((array for array in arrays if array.ndim == 2 and array.dtype.kind in "iu"), ())
            by_row = dict(zip(saved["row_numbers"].tolist(), tokens, strict=False))
    except (OSError, ValueError, KeyError, BadZipFile) as error:
        raise InputError(f"The saved batch {path} cannot be read: {error}") from error
    rows = [row for row in rows if row in by_row][:_MOST_ROWS]
    return {
        row: decode([token for token in by_row[row][:_MOST_TOKENS].tolist() if token >= 0]) for row in rows
    }
