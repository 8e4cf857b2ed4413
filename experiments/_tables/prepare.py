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
from .files import Reading
from .rows import data_rows
from .table import read_table

_MOST_HELD_OUT = 2000


class Roles(NamedTuple):
    """What the user said about the columns, by name."""

    target: str
    task: str | None = None
    ignore: Sequence[str] = ()
    text: Sequence[str] = ()
    keep: Sequence[str] = ()
    group: str | None = None
    time: str | None = None
    missing: Sequence[str] = ()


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


def prepare(
    path: Path, roles: Roles, reading: Reading, share: float, seed: int, *, medians: bool = False
) -> Prepared:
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
    cells = data_rows(Cells(table))
    target = read_target(cells, roles.target, roles.task, roles.missing, is_text=place in text)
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
    training, held_out = _split_rows(target, share, seed, group, time)
    columns = learn_columns(cells.table, inputs, training, medians=medians)
    x = encode(cells, columns).x
    if not splitting:
        table.notes.append(
            "Rows are held out at random. That flatters the scores if the rows come in groups, "
            "such as a patient's visits, or in order of time. Then give --group or --time."
        )
    digest = hashlib.sha256(repr(target.y.tolist()).encode())
    for values in filter(None, [*inputs, group, time]):
        digest.update(repr(values._replace(by_row=values.by_row.tolist())).encode())
    # A column that has two roles is read twice.
    about = table.names[place], target.task, list(dict.fromkeys(table.notes)), digest.hexdigest()
    return Prepared(x, target.y, training, held_out, columns, *about)


def _split_rows(
    target: Target, share: float, seed: int, group: Values | None, time: Values | None
) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the held-out ones, by position. Every class keeps a training row.

    A group, or else a moment in time, is never parted. With both, the latest groups to begin are
    held out.
    """
    table, count = target.cells.table, len(target.y)
    if time is not None and (missing := time.by_row.isna() | (time.kind == "text")).any():
        problem = "is no date or number, which --time needs in every row."
        raise table.fault(missing.idxmax(), table.place(time.name), problem)
    units = np.arange(count)
    if (joined := group or time) is not None:
        # A row without a group is one of its own.
        codes = pd.factorize(joined.by_row.where(joined.by_row != ""))[0]
        units = np.unique(np.where(codes < 0, count + units, codes), return_inverse=True)[1]
    sizes = np.bincount(units)
    order = np.random.default_rng(seed).permutation(len(sizes))
    if time is not None:
        starts = time.by_row.groupby(units).min().to_numpy()
        order = order[np.argsort(-starts[order], kind="stable")]

    # Of each class, the unit that would be held out last stays.
    ranks = pd.Series(np.argsort(order)[units])
    staying = ranks.groupby(target.y).max() if target.task == "classification" else [ranks.max()]
    wanted = min(max(round(share * count), 1), _MOST_HELD_OUT)
    free = np.delete(order, np.unique(staying))
    chosen = free[np.cumsum(sizes[free]) - sizes[free] < wanted]
    is_held_out = np.isin(units, chosen)
    if not is_held_out.any():
        what = "row" if joined is None else f"value of {joined.name!r}"
        raise ValueError(f"No {what} can be held out: the fit needs each one, or has no other.")
    if time is not None and not np.array_equal(chosen, order[: len(chosen)]):
        table.notes.append("Some of the latest rows are fitted, since their class has no others.")
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
