"""From a file and the roles of its columns to the numbers that are fitted and scored."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import Cells
from .columns import (
    Column,
    Target,
    Values,
    encode,
    learn_columns,
    read_inputs,
    read_target,
    read_values,
)
from .options import Reading
from .rows import data_rows
from .split import signs_of_dependence, split_rows
from .table import read_table
from .text import listed


class Roles(NamedTuple):
    """What the user said about the columns, by name."""

    target: str
    task: str | None = None
    ignore: Sequence[str] = ()
    text: Sequence[str] = ()
    keep: Sequence[str] = ()
    group: str | None = None
    time: str | None = None


class Prepared(NamedTuple):
    """Every row that has a target, with the positions of those to fit and of those to score.

    ``digest`` is of what was read, so that the same table saved in another way counts as the same.
    """

    x: np.ndarray
    y: np.ndarray
    training: np.ndarray
    held_out: np.ndarray
    columns: list[Column]
    target: str
    task: str
    notes: list[str]
    digest: str


def prepare(path: Path, roles: Roles, reading: Reading, share: float, seed: int) -> Prepared:
    splitting = [name for name in (roles.group, roles.time) if name is not None]
    named = [roles.target, *roles.ignore, *roles.text, *roles.keep, *splitting]
    table = read_table(path, named, reading)
    place = table.place(roles.target)
    ignored, text, kept, split_by = (
        set(map(table.place, names)) for names in (roles.ignore, roles.text, roles.keep, splitting)
    )
    if ignored & {place, *text, *kept}:
        raise ValueError(
            "--ignore names a column that is also given as --target, --text or --keep."
        )
    if place in kept | split_by:
        raise ValueError("--keep, --group and --time need another column than the target.")
    target = read_target(data_rows(Cells(table)), roles.target, roles.task, is_text=place in text)
    cells, group, time = target.cells, None, None
    if roles.time is not None:
        time = read_values(cells, table.place(roles.time))
    if roles.group is not None:
        group = read_values(cells, own := table.place(roles.group), is_text=True)
        if own not in kept | ignored:
            table.notes.append(
                f"Column {group.name!r} is left out: held-out groups are new. --keep keeps it."
            )
            ignored.add(own)
    inputs = read_inputs(cells, {place, *ignored}, text, kept)
    training, held_out = split_rows(target, share, seed, group, time)
    columns = learn_columns(cells.table, inputs, training)
    x = encode(cells, columns).x
    if not splitting:
        others = [read_values(cells, p, is_text=True) for p in sorted(ignored)]
        table.notes.extend(signs_of_dependence(target, [*inputs, *others]))
    _note_wild_inputs(inputs, table.notes)
    if target.task == "regression":
        training, held_out = _without_wild_targets(target, training, held_out)
    digest = hashlib.sha256(repr(target.y.tolist()).encode())
    for values in filter(None, [*inputs, group, time]):
        digest.update(repr(values._replace(by_row=values.by_row.tolist())).encode())
    # A column that has two roles is read twice.
    about = table.names[place], target.task, list(dict.fromkeys(table.notes)), digest.hexdigest()
    return Prepared(x, target.y, training, held_out, columns, *about)


def _wild(values: pd.Series, *, is_target: bool) -> pd.Series:
    from pp_bounded.models._estimators import scaling

    values = values.dropna()
    rule = scaling.WILD_TARGET if is_target else scaling.WILD_INPUT
    return values[~values.between(*scaling.ordinary_range(values, np.ones(len(values)), rule))]


def _note_wild_inputs(inputs: Sequence[Values], notes: list[str]) -> None:
    for values in inputs:
        if values.kind != "text" and len(wild := _wild(values.by_row, is_target=False)):
            shown = listed(wild.unique().tolist(), 3) if values.kind == "number" else "the date"
            notes.append(
                f"In {values.name!r}, {shown} in row(s) {listed(wild.index.tolist())} is far from "
                "all the other values, so it does not set the column's scale."
            )


def _without_wild_targets(
    target: Target, training: np.ndarray, held_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The training rows are judged among themselves, so that the held-out ones decide nothing."""
    y, table = pd.Series(target.y), target.cells.table
    wild = np.union1d(
        _wild(y[training], is_target=True).index,
        np.intersect1d(_wild(y, is_target=True).index, held_out),
    )
    if len(wild):
        table.notes.append(
            f"Left out for a target that is far from all the others, such as {y[wild[0]]:g}: "
            f"row(s) {listed(table.cells.index[wild].tolist())}."
        )
    return np.setdiff1d(training, wild), np.setdiff1d(held_out, wild)
