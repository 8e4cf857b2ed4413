"""How much the benchmark runs, and what each method is told."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

TRAINING_DIGITS = 54_000
"""Of MNIST's 60,000, in the file's order. The rest are the validation digits."""


@dataclass(frozen=True)
class Budget:
    """One backbone's run.

    Attributes:
        modes: Of the ensemble, MultiSWAG, the Laplace mixtures and our recipe.
        epochs: Of MAP, dropout, the ensemble and the Laplace mixtures' modes.
        start_epochs: Of the modes from which SWAG, the chains and fine-tuning go on.
        sgd_rate: Of training; None for ``train``'s Adam.
        layers: Those that the methods vary; None for all.
        draws: Of each method, over all its modes. The paper's own chain keeps five at most.
        paper_warmup: Steps of the paper's chain, as is ``paper_samples``.
        warmup: Trajectories of our chain, as is ``thinning``, between its draws.
        test_digits: For accuracy, NLL and ECE, in each seed.
        distorted_digits: Of those, for the AUCs. There are as many Fashion-MNIST images.
    """

    seeds: int
    training_digits: int
    modes: int
    epochs: int
    start_epochs: int
    sgd_rate: float | None
    layers: str | None
    draws: int
    swag_epochs: float
    swag_rate: float
    paper_warmup: int
    paper_samples: int
    fine_tune_epochs: float
    warmup: int
    thinning: int
    test_digits: int
    distorted_digits: int


@dataclass(frozen=True)
class Preset:
    """``minutes`` are each backbone's, on one core."""

    name: str
    budgets: Mapping[str, Budget]
    minutes: Mapping[str, int]


_PAPER = Budget(
    seeds=5, training_digits=TRAINING_DIGITS, modes=5, epochs=20, start_epochs=10, sgd_rate=1e-3,
    layers=None, draws=50, swag_epochs=10, swag_rate=0.01, paper_warmup=1000, paper_samples=400,
    fine_tune_epochs=10, warmup=30, thinning=15, test_digits=10_000, distorted_digits=10_000,
)  # fmt: skip
_LAPTOP = replace(
    _PAPER, epochs=1, start_epochs=1, sgd_rate=None, draws=10, swag_epochs=0.1, swag_rate=0.1,
    paper_warmup=100, paper_samples=40, fine_tune_epochs=0.05, warmup=1, thinning=1,
    test_digits=2000, distorted_digits=300,
)  # fmt: skip
_QUICK = replace(
    _LAPTOP, seeds=1, training_digits=4096, modes=2, epochs=2, start_epochs=2, draws=4,
    swag_epochs=0.5, swag_rate=0.01, paper_warmup=20, paper_samples=8, fine_tune_epochs=0.1,
    test_digits=500, distorted_digits=100,
)  # fmt: skip
_RESNET = replace(
    _QUICK, training_digits=2048, epochs=1, start_epochs=1, layers="output", swag_epochs=0.25,
    paper_warmup=8, paper_samples=4, test_digits=300, distorted_digits=50,
)  # fmt: skip

PRESETS = {
    "quick": Preset("quick", {"cnn": _QUICK}, {"cnn": 5}),
    "laptop": Preset("laptop", {"cnn": _LAPTOP, "resnet18": _RESNET}, {"cnn": 45, "resnet18": 10}),
    "paper": Preset(
        "paper", {"cnn": _PAPER, "resnet18": _PAPER}, {"cnn": 1500, "resnet18": 80_000}
    ),
}

TUNED: dict[str, dict[str, Any]] = {
    "laplace": {"curvature": "layers", "beta": None},
    "bounded_mala": {"curvature": "layers"},
}
"""What ``--search`` chose on the validation digits, besides the laptop's ``swag_rate``."""

_FROM_START = ("swag", "multiswag", "mala", "lbmala_paper", "fine_tuned")
_ONE_MODE = ("map", "swag", "mala", "lbmala_paper", "fine_tuned")


def modes_of(method: str, budget: Budget) -> list[tuple[int, int]]:
    """The shared modes that a method takes, as (epochs, number)."""
    if method in ("dropout", "ink"):
        return []
    epochs = budget.start_epochs if method in _FROM_START else budget.epochs
    return [(epochs, number) for number in range(1 if method in _ONE_MODE else budget.modes)]


def options_of(method: str, budget: Budget) -> dict[str, Any]:
    """The arguments of ``fit_posterior`` that follow from the budget."""
    each = budget.draws // budget.modes
    tuning = {"num_draws": min(budget.draws, 5), "fine_tune_epochs": budget.fine_tune_epochs}
    chain = {"num_warmup": budget.paper_warmup, "num_samples": budget.paper_samples, **tuning}
    swag = {"swag_epochs": budget.swag_epochs, "learning_rate": budget.swag_rate}
    options: dict[str, dict[str, Any]] = {
        "dropout": {"num_draws": budget.draws, "epochs": budget.epochs},
        "swag": {"num_draws": budget.draws, **swag},
        "multiswag": {"num_draws": each, **swag},
        # The evidence may leave it a single mode, which must then supply all the draws.
        "laplace": {"num_draws": budget.draws},
        "laplace_fixed": {"num_draws": each},
        "mala": chain,
        "lbmala_paper": chain,
        "bounded_mala": {
            "num_draws": each,
            "num_warmup": budget.warmup,
            "num_samples": each * budget.thinning,
        },
        "fine_tuned": tuning,
    }
    return options.get(method, {})
