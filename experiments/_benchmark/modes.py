"""The trained modes that the benchmark's methods share, each saved as soon as it is found."""

import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import xarray as xr

from pp_bounded import evaluation as ev
from pp_bounded._io.labels import Labels
from pp_bounded._run.jobs import Workers
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.experiments._folder import StudyFolder
from pp_bounded.models import Mode, NetModel, predict, train

from .replicate import Replicate, Sources

_FIRST_RATE, _SLOWING, _MISSES = 5e-3, 4, 2


class Trained(NamedTuple):
    """A mode, and the CPU seconds that it took."""

    mode: Mode
    seconds: float


def shared_modes(
    folder: StudyFolder,
    workers: Workers,
    replicate: Replicate,
    wanted: Iterable[tuple[int, int]],
    bar: Any,
) -> dict[tuple[int, int], Trained]:
    """The modes of these (epochs, number). Those that the folder lacks are trained first."""
    names = {
        (epochs, number): f"mode-{replicate.backbone}-{epochs}-epochs-{replicate.seed}-{number}"
        for epochs, number in sorted(wanted)
    }
    jobs = {name: (replicate, *which) for which, name in names.items() if not folder.has(name)}
    bar.set_postfix_str(f"training {len(jobs)} modes")
    for done, (name, tree) in enumerate(workers.run(_train, jobs), 1):
        folder.save(name, tree)
        bar.set_postfix_str(f"trained {done} of {len(jobs)} modes")
    return {which: _trained(folder.read(name)) for which, name in names.items()}


def train_until_converged(
    model: NetModel, training: LabeledImages, validation: LabeledImages, key: Any, most_epochs: int
) -> tuple[Mode, int]:
    """The mode with the least validation NLL, and the number of epochs that were run.

    An epoch that does not lower the NLL is undone, and slows Adam down. The second ends training.
    """
    best, least, misses = None, math.inf, 0
    for epoch in range(1, most_epochs + 1):
        mode = train(
            model, *training, key=jax.random.fold_in(key, epoch), start=best, epochs=1,
            learning_rate=_FIRST_RATE / _SLOWING**misses, progress_bar=False,
        )  # fmt: skip
        predictions = predict(model, mode, validation.x, batch_size=32, progress_bar=False)
        if (nll := ev.classification_metrics(predictions, validation.y).nll) < least or not best:
            best, least = mode, nll
        elif (misses := misses + 1) == _MISSES:
            break
    assert best is not None
    return best, epoch


def _train(sources: Sources, job: tuple[Replicate, int, int]) -> xr.DataTree:
    replicate, epochs, number = job
    model, training = replicate.model, replicate.training(sources)
    key, begin = jax.random.fold_in(jax.random.key(replicate.seed), number), time.process_time()
    if replicate.budget.until_converged:
        validation = replicate.validation(sources)
        mode, epochs = train_until_converged(model, training, validation, key, epochs)
    else:
        options = {"epochs": epochs, "optimizer": replicate.optimizer, "progress_bar": False}
        mode = train(model, *training, key=key, **options)
    tree = xr.DataTree.from_dict({n: Labels().dataset(p, ()) for n, p in mode._asdict().items()})
    tree.attrs.update(seconds=time.process_time() - begin, epochs=epochs)
    return tree


def _trained(saved: xr.DataTree) -> Trained:
    parts = ({str(k): v.values for k, v in saved[name].data_vars.items()} for name in Mode._fields)
    return Trained(Mode(*parts), float(saved.attrs["seconds"]))
