"""How much the benchmark runs, what each method is told, and each seed's net and rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from pp_bounded.experiments._data import LabeledImages
from pp_bounded.models import CNN, GaussianPrior, NetModel, ResNet18, as_model
from pp_bounded.models._pipeline.training import SGD

TRAINING_DIGITS = 54_000
"""Of MNIST's 60,000, in the file's order. The rest are the validation digits."""
CLOTHES = "cnn_clothes"
"""The CNN on some classes of Fashion-MNIST, to which the other classes are strange."""
KNOWN_CLASSES = 6
NETS: dict[str, Callable[..., Any]] = {
    "cnn": CNN,
    CLOTHES: lambda key: CNN(KNOWN_CLASSES, key=key),
    "resnet18": ResNet18,
}

LABELS = {
    "bounded_mala_novelty": "Our chain, novelty",
    "ensemble_novelty": "Deep ensemble, novelty",
    "map_novelty": "MAP, novelty",
    "gram": "Gram matrices",
    "mahalanobis": "Mahalanobis",
    "knn": "Nearest neighbours",
    "vim": "ViM",
    "bounded_mala": "Our chain",
    "ensemble": "Deep ensemble",
    "map": "MAP",
    "dropout": "MC dropout",
    "swag": "SWAG",
    "multiswag": "MultiSWAG",
    "laplace": "Laplace mixture",
    "laplace_fixed": "Laplace, fixed noise",
    "mala": "Unbounded MALA",
    "lbmala_paper": "lbMALA, the paper's",
    "fine_tuned": "Fine-tuning alone",
    "laplace_equal": "Laplace, equal weights",
    "max_softmax": "MAP, max-softmax",
    "energy": "MAP, energy",
    "ink": "Amount of ink",
}
"""Each method. One whose name ends in _novelty comes of the same fit as its first part."""
BASELINES = (
    "dropout", "swag", "multiswag", "laplace", "laplace_equal", "laplace_fixed", "mala",
    "lbmala_paper", "fine_tuned",
)  # fmt: skip
_FROM_START = ("swag", "multiswag", "mala", "lbmala_paper", "fine_tuned")
_ONE_MODE = ("map", "max_softmax", "energy", "swag", "mala", "lbmala_paper", "fine_tuned")


@dataclass(frozen=True)
class Budget:
    """One backbone's run.

    Attributes:
        baseline_seeds: How many of the seeds also run the paper's other methods, ``BASELINES``.
        validation_images: They end training, and are the ordinary inputs of ``fit_novelty``.
        modes: Of the ensemble, MultiSWAG, the Laplace mixtures, our chain and the detectors.
        epochs: Of the modes. If ``until_converged``, the most.
        start_epochs: The same, for the modes from which SWAG and the paper's chain go on.
        until_converged: Whether training ends when the validation NLL stops falling.
        sgd_rate: Of training for a fixed number of epochs; None for ``train``'s Adam.
        draws: Of each baseline, over all its modes. The paper's own chain keeps five at most.
        paper_warmup: Steps of the paper's chain, as is ``paper_samples``.
        cycles: Of our chain in each mode, each of ``cycle_epochs``. None is the default.
        detector_images: The training images that novelty and the other detectors are given.
        test_images: For accuracy, NLL and ECE, in each seed.
        strange_images: In each condition, and of the test images, for the AUCs.
    """

    seeds: int
    baseline_seeds: int
    training_images: int
    validation_images: int
    modes: int
    epochs: int
    start_epochs: int
    until_converged: bool
    sgd_rate: float | None
    dropout_epochs: int
    draws: int
    swag_epochs: float
    swag_rate: float
    paper_warmup: int
    paper_samples: int
    fine_tune_epochs: float
    cycles: int | None
    cycle_epochs: float | None
    detector_images: int
    test_images: int
    strange_images: int

    def modes_of(self, method: str) -> list[tuple[int, int]]:
        """The shared modes that a method takes, as (epochs, number)."""
        count = 0 if method in ("dropout", "ink") else 1 if method in _ONE_MODE else self.modes
        epochs = self.start_epochs if method in _FROM_START else self.epochs
        return [(epochs, number) for number in range(count)]

    def options_of(self, method: str) -> dict[str, Any]:
        """The arguments of ``fit_posterior``, or of a detector.

        ``--search`` chose the detectors', Laplace's β and ``swag_rate``, on validation digits.
        """
        each = self.draws // self.modes
        tuning = {"num_draws": min(self.draws, 5), "fine_tune_epochs": self.fine_tune_epochs}
        chain = {"num_warmup": self.paper_warmup, "num_samples": self.paper_samples, **tuning}
        swag = {"swag_epochs": self.swag_epochs, "learning_rate": self.swag_rate}
        laplace = {"method": "laplace", "curvature": "fisher", "beta": 0.03}
        options: dict[str, dict[str, Any]] = {
            "dropout": {"num_draws": self.draws, "epochs": self.dropout_epochs},
            "swag": {"num_draws": self.draws, **swag},
            "multiswag": {"num_draws": each, **swag},
            # The evidence may leave it a single mode, which must then supply all the draws.
            "laplace": {"num_draws": self.draws, **laplace},
            "laplace_equal": {"num_draws": each, "mode_weights": "equal", **laplace},
            "laplace_fixed": {"num_draws": each},
            "mala": chain,
            "lbmala_paper": chain,
            # The modes were trained on these very rows, so the wide wall is safe.
            "bounded_mala": {"beta": 1.0, "cycles": self.cycles, "cycle_epochs": self.cycle_epochs},
            "fine_tuned": tuning,
            "knn": {"k": 1},
            "vim": {"share": 0.75},
            "gram": {"orders": 3, "image": True},
        }
        return options.get(method, {})


_PAPER = Budget(
    seeds=5, baseline_seeds=5, training_images=TRAINING_DIGITS,
    validation_images=2000, modes=5, epochs=20, start_epochs=10, until_converged=False,
    sgd_rate=1e-3, dropout_epochs=20, draws=50, swag_epochs=10, swag_rate=0.01, paper_warmup=1000,
    paper_samples=400, fine_tune_epochs=10, cycles=None, cycle_epochs=None,
    detector_images=TRAINING_DIGITS, test_images=10_000, strange_images=10_000,
)  # fmt: skip
_FULL = replace(
    _PAPER, epochs=30, start_epochs=30, until_converged=True, sgd_rate=None, dropout_epochs=8,
    draws=20, swag_epochs=2, detector_images=10_000, test_images=2000, strange_images=1000,
)  # fmt: skip
_FULL_RESNET = replace(_FULL, seeds=1, training_images=10_000, modes=3, draws=9)
_FULL_CLOTHES = replace(_FULL, training_images=4000, validation_images=1000, test_images=1000)
_LAPTOP = replace(
    _FULL, baseline_seeds=1, training_images=20_000, modes=3, draws=6, swag_epochs=0.5,
    fine_tune_epochs=0.5, cycles=1, detector_images=5120, test_images=1000,
)  # fmt: skip
_LAPTOP_RESNET = replace(
    _LAPTOP, seeds=1, baseline_seeds=0, training_images=10_000, validation_images=256, modes=2,
    epochs=1, start_epochs=1, until_converged=False, cycle_epochs=0.5, detector_images=1280,
    test_images=256, strange_images=100,
)  # fmt: skip
_LAPTOP_CLOTHES = replace(_FULL_CLOTHES, seeds=3, baseline_seeds=0, modes=3, cycles=1)
_QUICK = replace(
    _LAPTOP, seeds=1, training_images=4096, validation_images=500, modes=2, epochs=2,
    start_epochs=2, until_converged=False, dropout_epochs=2, draws=4,
    paper_warmup=20, paper_samples=8, fine_tune_epochs=0.1, cycle_epochs=2, test_images=500,
    strange_images=100,
)  # fmt: skip

PRESETS = {
    "quick": {"cnn": _QUICK},
    "laptop": {"cnn": _LAPTOP, CLOTHES: _LAPTOP_CLOTHES, "resnet18": _LAPTOP_RESNET},
    "full": {"cnn": _FULL, CLOTHES: _FULL_CLOTHES, "resnet18": _FULL_RESNET},
    "paper": {"cnn": _PAPER, "resnet18": _PAPER},
}


class Sources(NamedTuple):
    """MNIST's training set, and Fashion-MNIST's test set. The search has no clothes."""

    digits: LabeledImages
    clothes: Any


class Replicate(NamedTuple):
    """One seed of one backbone."""

    backbone: str
    budget: Budget
    seed: int

    @property
    def methods(self) -> list[str]:
        """Those that are fitted in this seed."""
        left_out = () if self.seed < self.budget.baseline_seeds else BASELINES
        return [name for name in LABELS if name not in left_out and not name.endswith("_novelty")]

    @property
    def model(self) -> NetModel:
        return model_of(self.backbone)

    @property
    def optimizer(self) -> Any:
        return self.budget.sgd_rate and SGD(self.budget.sgd_rate, momentum=0.9)

    @property
    def key(self) -> jax.Array:
        """The same for every method, so that the paper's chain and its controls see one noise."""
        return jax.random.fold_in(jax.random.key(self.seed), 2**31)

    @property
    def classes(self) -> np.ndarray:
        """Of the clothes, in this seed's order. The net knows the first ``KNOWN_CLASSES``."""
        return np.random.default_rng(self.seed).permutation(10)

    def training(self, sources: Sources) -> LabeledImages:
        return self._known(sources)._rows(slice(self.budget.training_images))

    def validation(self, sources: Sources) -> LabeledImages:
        start = self.budget.training_images if self.backbone == CLOTHES else TRAINING_DIGITS
        return self._known(sources)._rows(slice(start, start + self.budget.validation_images))

    def test_clothes(self, sources: Sources) -> LabeledImages:
        return self._known(sources)._rows(slice(-self.budget.test_images, None))

    def _known(self, sources: Sources) -> LabeledImages:
        if self.backbone != CLOTHES:
            return sources.digits
        labels = np.argsort(self.classes).astype(np.int32)[sources.clothes.y]
        return LabeledImages(sources.clothes.x, labels)._rows(labels < KNOWN_CLASSES)


@cache
def model_of(backbone: str) -> NetModel:
    """One object for each backbone, so that every seed uses the same compiled programs."""
    net = NETS[backbone](key=jax.random.key(0))
    return as_model(net, prior=GaussianPrior(1.0), batch_size=64)
