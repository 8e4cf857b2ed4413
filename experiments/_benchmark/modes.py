"""The trained modes that the benchmark's methods share, each saved as soon as it is found."""

import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import jax
import xarray as xr

from pp_bounded._io.labels import Labels
from pp_bounded._run.jobs import Workers
from pp_bounded.experiments._data import LabeledImages
from pp_bounded.experiments._folder import StudyFolder
from pp_bounded.models import CNN, GaussianPrior, Mode, NetModel, ResNet18, as_model, train
from pp_bounded.models._pipeline.recipes import BATCH_SIZE, SGD

from .plan import Budget

NETS: dict[str, Callable[..., Any]] = {"cnn": CNN, "resnet18": ResNet18}


class Run(NamedTuple):
    """One seed of one backbone."""

    backbone: str
    budget: Budget
    seed: int

    @property
    def model(self) -> NetModel:
        return model_of(self.backbone, self.budget.layers, 1.0)

    @property
    def optimizer(self) -> Any:
        return self.budget.sgd_rate and SGD(self.budget.sgd_rate, momentum=0.9)

    def rows(self, training: LabeledImages) -> tuple[Any, Any]:
        return training.x[: self.budget.training_digits], training.y[: self.budget.training_digits]


class Trained(NamedTuple):
    """A mode, and the CPU seconds that it took."""

    mode: Mode
    seconds: float


@cache
def model_of(backbone: str, layers: str | None, prior_scale: float) -> NetModel:
    """One object for each choice, so that every seed uses the same compiled programs."""
    net, prior = NETS[backbone](key=jax.random.key(0)), GaussianPrior(prior_scale)
    return as_model(net, layers=layers, prior=prior, batch_size=BATCH_SIZE)


def shared_modes(
    folder: StudyFolder, workers: Workers, run: Run, wanted: Iterable[tuple[int, int]], bar: Any
) -> dict[tuple[int, int], Trained]:
    """The modes of these (epochs, number). Those that the folder lacks are trained first."""
    names = {
        (epochs, number): f"mode-{run.backbone}-{epochs}-epochs-{run.seed}-{number}"
        for epochs, number in sorted(wanted)
    }
    jobs = {name: (run, *which) for which, name in names.items() if not folder.has(name)}
    bar.set_postfix_str(f"training {len(jobs)} modes")
    for done, (name, tree) in enumerate(workers.run(_train, jobs), 1):
        folder.save(name, tree)
        bar.set_postfix_str(f"trained {done} of {len(jobs)} modes")
    return {which: _trained(folder.read(name)) for which, name in names.items()}


def _train(training: LabeledImages, job: tuple[Run, int, int]) -> xr.DataTree:
    run, epochs, number = job
    key = jax.random.fold_in(jax.random.key(run.seed), number)
    options = {"epochs": epochs, "optimizer": run.optimizer, "progress_bar": False}
    begin = time.process_time()
    mode = train(run.model, *run.rows(training), key=key, **options)
    tree = xr.DataTree.from_dict({n: Labels().dataset(p, ()) for n, p in mode._asdict().items()})
    tree.attrs["seconds"] = time.process_time() - begin
    return tree


def _trained(saved: xr.DataTree) -> Trained:
    parts = ({str(k): v.values for k, v in saved[name].data_vars.items()} for name in Mode._fields)
    return Trained(Mode(*parts), float(saved.attrs["seconds"]))
