"""How :func:`sample_net` trains, and its presets that run one Markov chain at one temperature."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pp_bounded._arguments import positive
from pp_bounded._run.schedule import Schedule

BATCH_SIZE = 64

# Training, unless told otherwise: Adam, whose rate rises over a share of the steps and then falls
# along a cosine. With the usual decay of 0.999, the first large gradients would damp a short run.
LEARNING_RATE = 5e-3
TRAINING_STEPS = 2500
WARMUP_SHARE = 0.05
SQUARES_DECAY = 0.99

# What mini-batch noise may add to the mean loss of a row, in nats.
_EXCESS_LOSS = 0.0025
# How far the draws may lie from a mode, as a share of the mode's own length.
_REACH = 0.25
# A classifier with more weights than this gets curvature="layers". Its draws then change a logit
# on the training data by about this much.
LAYERS_FROM = 10_000
LOGIT_REACH = 0.15


class SGD(NamedTuple):
    """An optimiser that either back end can build."""

    rate: float
    momentum: float


@dataclass(frozen=True)
class Recipe:
    """``sampler`` goes to ``BoundedMALA``; ``training`` and ``fine_tuning`` go to ``train``.

    Training lasts at least ``least_epochs``. A β of None is set by :func:`beta_for`.
    """

    modes: int
    training: Mapping[str, Any]
    least_epochs: int
    sampler: Mapping[str, Any]
    num_warmup: int
    num_samples: int
    thinning: int
    fine_tune_epochs: float
    fine_tuning: Mapping[str, Any]
    prefers_layers: bool = False

    def with_epochs(self, epochs: float | None, fine_tune_epochs: float | None) -> "Recipe":
        """This recipe, with the user's lengths of training where they are given."""
        training = self.training if epochs is None else {**self.training, "epochs": epochs}
        tuning = self.fine_tune_epochs
        if fine_tune_epochs is not None:
            tuning = fine_tune_epochs and positive(
                "fine_tune_epochs", fine_tune_epochs, "0 is none."
            )
        return replace(self, training=training, fine_tune_epochs=tuning)

    def schedule(
        self, num_warmup: int | None, num_samples: int | None, thinning: int | None
    ) -> Schedule:
        """The chain's length, with the user's numbers where they are given."""
        return Schedule(
            self.num_warmup if num_warmup is None else num_warmup,
            self.num_samples if num_samples is None else num_samples,
            self.thinning if thinning is None else thinning,
        )


PRESETS = {
    "steady": Recipe(
        modes=5,
        training={},
        least_epochs=8,
        sampler={
            "beta": None,
            "region": "ellipsoid",
            "curvature": "fisher",
            "correction": "none",
            "num_steps": 20,
        },
        num_warmup=30,
        num_samples=150,
        thinning=15,
        fine_tune_epochs=0,
        fine_tuning={"learning_rate": 1e-3},
        prefers_layers=True,
    ),
    "paper": Recipe(
        modes=1,
        training={"epochs": 10, "optimizer": SGD(1e-3, momentum=0.9)},
        least_epochs=0,
        sampler={
            "beta": 2.0,
            "curvature": "diagonal",
            "boundary": "project",
            "correction": "batch",
            "num_steps": 1,
            "step_size": 1e-6,
            "adapt_step_size": False,
            "inverse_mass_matrix": 1.0,
            "adapt_mass_matrix": False,
        },
        num_warmup=1000,
        num_samples=400,
        thinning=80,
        fine_tune_epochs=10,
        fine_tuning={"optimizer": SGD(1e-4, momentum=0.9)},
    ),
}


def default_epochs(rows: int, batch_size: int) -> int:
    return math.ceil(TRAINING_STEPS * min(batch_size, rows) / rows)


def beta_for(mode_length: float, sigma_length: float) -> float:
    """The β that keeps draws within ``_REACH`` of a mode's length ‖θ‖, given ‖σ‖₂.

    Most of a big net's σ is the prior's sd, so a fixed β would let that arbitrary choice decide
    how much noise the weights get. Where the data pins the weights down, β is just under one.
    """
    return min(max(_REACH * mode_length / sigma_length, 0.01), 0.9)


def beta_for_logits(logit_sd: float) -> float:
    """The β at which draws change a logit by ``LOGIT_REACH``, given the change at β = 1."""
    return LOGIT_REACH / max(logit_sd, LOGIT_REACH / 0.9)


def noise_limited_step(informed: float, rows: int, batch_size: int, num_steps: int) -> float:
    """The step, in Laplace-whitened units, at which mini-batch noise does little harm.

    ``informed`` is the trace of the likelihood's whitened curvature: the number of weights that
    the data knows more about than the prior does. A batch's gradient then has total noise variance
    informed·rows/batch_size, and friction 1/(ε·num_steps) turns that into an excess energy of
    ε²·num_steps·informed·rows / (4·batch_size). It may be neither more than the thermal energy,
    informed/2, nor more than ``_EXCESS_LOSS`` a row.
    """
    budget = min(2 / rows, 4 * _EXCESS_LOSS / max(informed, 1))
    return math.sqrt(batch_size * budget / num_steps)
