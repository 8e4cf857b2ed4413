"""``pp-bounded predict``: new rows with their predictions, uncertainty and flags."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from pp_bounded._io.atomic import writing

from .cells import Cells
from .columns import encode
from .files import Reading, stem
from .rows import data_rows
from .run import TableModel, check_output
from .table import read_table, write_table

_ROWS_PER_BLOCK = 500


def run(args: argparse.Namespace) -> None:
    out = args.out or Path(f"{stem(args.table)}-predictions.csv")
    check_output(out, args.overwrite, args.table, *args.run.glob("*.nc"))
    saved = TableModel.read(args.run)
    table = read_table(args.table, [column.name for column in saved.columns], Reading.of(args))
    cells = data_rows(
        Cells(table), [word for column in saved.columns for word in column.categories]
    )
    table = cells.table
    x, novelties = encode(cells, saved.columns)
    print(*(f"- {note}\n" for note in table.notes), sep="", end="", file=sys.stderr)

    estimator = saved.estimator
    mark = cells.decimal or ("comma" if table.separator == ";" else "point")
    decimal = "," if mark == "comma" else "."
    blocks = []
    with tqdm(total=len(x), desc="predict", unit="row", delay=2) as bar:
        for block in np.split(x, range(_ROWS_PER_BLOCK, len(x), _ROWS_PER_BLOCK)):
            if saved.about["task"] == "regression":
                blocks.append(pd.DataFrame(_numbers(estimator, block, args.prob, decimal)))
            else:
                blocks.append(pd.DataFrame(_labels(estimator, block, args.prob)))
            bar.update(len(block))
    added = pd.concat(blocks, ignore_index=True)
    added["distance"] = distances = saved.distance(x)
    reasons = [
        ["far from the training rows"] * bool(far) + new
        for far, new in zip(saved.distance.flags(distances), novelties, strict=True)
    ]
    added["unlike_training"] = ["true" if found else "false" for found in reasons]
    added["reason"] = [" | ".join(found) for found in reasons]
    added.columns = [_unused(name, table.names) for name in added.columns]

    own = table.cells.set_axis(table.names, axis=1).reset_index(drop=True)
    frame = pd.concat([own, added], axis=1)
    with writing(out) as draft:
        write_table(draft, frame, table.separator, decimal)
    print(
        f"Wrote {out}. Flagged as unlike the training data: {sum(map(bool, reasons)):,} of "
        f"{len(x):,}, at a false-alarm rate of {100 * saved.about['false_alarm']:g}%."
    )


def _unused(name: str, taken: list[str]) -> str:
    return _unused(f"{name}_new", taken) if name in taken else name


def _labels(estimator: Any, x: Any, prob: float) -> dict[str, Any]:
    probs, entropy = estimator.predict_proba(x), estimator.uncertainty(x)
    return {
        "prediction": estimator.classes_[probs.argmax(axis=1)],
        **{f"probability {c}": p for c, p in zip(estimator.classes_, probs.T, strict=True)},
        "label_set": [" | ".join(labels) for labels in estimator.hdr(x, prob).labels],
        "entropy": entropy["total"].values,
        "epistemic_entropy": entropy["epistemic"].values,
    }


def _numbers(estimator: Any, x: Any, prob: float, decimal: str) -> dict[str, Any]:
    variance, limits = estimator.uncertainty(x), estimator.hdr(x, prob).intervals.values
    gaps = [
        " | ".join(
            f"({end:.10g} to {start:.10g})".replace(".", decimal)
            for end, start in zip(row[:-1, 1], row[1:, 0], strict=True)
            if np.isfinite(start)
        )
        for row in limits
    ]
    return {
        "prediction": estimator.predict(x),
        "sd": np.sqrt(variance["total"].values),
        "epistemic_sd": np.sqrt(variance["epistemic"].values),
        "lower": limits[:, 0, 0],
        "upper": np.nanmax(limits[..., 1], axis=1),
        "gaps": gaps,
    }
