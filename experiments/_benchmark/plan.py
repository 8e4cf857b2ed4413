"""How much the benchmark runs, and what each method is told."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

TRAINING_DIGITS = 54_000
"""Of MNIST's 60,000, in the file's order. The rest are the validation digits."""
CLOTHES = "cnn_clothes"
"""The CNN on some classes of Fashion-MNIST, to which the other classes are strange."""
KNOWN_CLASSES = 6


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


@dataclass(frozen=True)
class Preset:
    """``minutes`` are each backbone's, on one core."""

    name: str
    budgets: Mapping[str, Budget]
    minutes: Mapping[str, int]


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
    "quick": Preset("quick", {"cnn": _QUICK}, {"cnn": 5}),
    "laptop": Preset(
        "laptop",
        {"cnn": _LAPTOP, CLOTHES: _LAPTOP_CLOTHES, "resnet18": _LAPTOP_RESNET},
        {"cnn": 22, CLOTHES: 6, "resnet18": 12},
    ),
    "full": Preset(
        "full",
        {"cnn": _FULL, CLOTHES: _FULL_CLOTHES, "resnet18": _FULL_RESNET},
        {"cnn": 300, CLOTHES: 40, "resnet18": 400},
    ),
    "paper": Preset(
        "paper", {"cnn": _PAPER, "resnet18": _PAPER}, {"cnn": 1500, "resnet18": 80_000}
    ),
}

TUNED: dict[str, dict[str, Any]] = {
    "laplace": {"curvature": "fisher", "beta": 0.03},
    "knn": {"k": 1},
    "vim": {"share": 0.75},
    "gram": {"orders": 3, "image": True},
}
"""What ``--search`` chose on the validation digits, which also kept ``swag_rate``."""

BASELINES = (
    "dropout", "swag", "multiswag", "laplace", "laplace_fixed", "mala", "lbmala_paper",
    "fine_tuned",
)  # fmt: skip
_FROM_START = ("swag", "multiswag", "mala", "lbmala_paper", "fine_tuned")
_ONE_MODE = ("map", "swag", "mala", "lbmala_paper", "fine_tuned")


def modes_of(method: str, budget: Budget) -> list[tuple[int, int]]:
    """The shared modes that a method takes, as (epochs, number)."""
    if method in ("dropout", "ink"):
        return []
    epochs = budget.start_epochs if method in _FROM_START else budget.epochs
    return [(epochs, number) for number in range(1 if method in _ONE_MODE else budget.modes)]


def options_of(method: str, budget: Budget) -> dict[str, Any]:
    """The arguments of ``fit_posterior``, or for our chain of ``sample_net``."""
    each = budget.draws // budget.modes
    tuning = {"num_draws": min(budget.draws, 5), "fine_tune_epochs": budget.fine_tune_epochs}
    chain = {"num_warmup": budget.paper_warmup, "num_samples": budget.paper_samples, **tuning}
    swag = {"swag_epochs": budget.swag_epochs, "learning_rate": budget.swag_rate}
    options: dict[str, dict[str, Any]] = {
        "dropout": {"num_draws": budget.draws, "epochs": budget.dropout_epochs},
        "swag": {"num_draws": budget.draws, **swag},
        "multiswag": {"num_draws": each, **swag},
        # The evidence may leave it a single mode, which must then supply all the draws.
        "laplace": {"num_draws": budget.draws},
        "laplace_fixed": {"num_draws": each},
        "mala": chain,
        "lbmala_paper": chain,
        # The modes were trained on these very rows, so the wide wall is safe.
        "bounded_mala": {"beta": 1.0, "cycles": budget.cycles, "cycle_epochs": budget.cycle_epochs},
        "fine_tuned": tuning,
    }
    return options.get(method, {}) | TUNED.get(method, {})
