"""The conflict study's presets, data and fits, each reduced to what the report needs."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import Labels, groups_of
from pp_bounded.models import MLP, GaussianPrior, NetModel, as_model, fit_priors, predict, train

PRIORS = ("zero", "teacher")
"""The two priors of every case, named after their means."""

METHODS = {"auto": "default", "nuts": "NUTS", "vi": "VI"}
NOISE, _FIRST_NOISE = 0.1, 0.5
_TEACHER_BATCH, _LEARNING_RATE, _INITIAL_SD = 100, 0.01, 0.001


@dataclass(frozen=True)
class Case:
    """A teacher with these ``hidden`` layers, so many rows of its data, and both priors' sd.

    The data lie around ``offset``, which is about one sd of the output under the prior N(0, I).
    """

    title: str
    hidden: tuple[int, ...]
    num_rows: int
    prior_sd: float
    methods: tuple[str, ...]
    vi_steps: int
    offset: float = 100.0


@dataclass(frozen=True)
class Preset:
    """The study's sizes. The defaults are the full study's."""

    hidden: tuple[int, ...] = (100, 100)
    num_rows: int = 30_000
    batch_size: int = 1000
    small_hidden: tuple[int, ...] = (16,)
    few_rows: int = 50
    teacher_steps: int = 15_000
    vi_steps: int = 3000
    small_vi_steps: int = 30_000
    nuts_samples: int = 1000
    repeats: int = 3
    num_draws: int = 1000
    num_prior_draws: int = 500
    grid_size: int = 200

    @property
    def cases(self) -> dict[str, Case]:
        """No sampler can be shown to mix over the poster's net, so a small one is fitted too."""
        poster = Case("Poster", self.hidden, self.num_rows, 1.0, ("auto", "vi"), self.vi_steps)
        methods = tuple(METHODS)
        steps = self.small_vi_steps
        small = Case("Small", self.small_hidden, self.few_rows, 1.0, methods, steps, offset=5.0)
        narrow = replace(small, title="Small, narrow priors", prior_sd=0.1)
        return {"poster": poster, "small": small, "narrow": narrow}


PRESETS = {"quick": Preset(nuts_samples=250, repeats=1), "full": Preset()}


class Run(NamedTuple):
    """One fit."""

    case: str
    method: str
    repeat: int
    prior: str

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


def features(x: np.ndarray) -> np.ndarray:
    """x, |x| and x², standardised by their moments under U[−10, 10]."""
    mean, variance = np.array([0, 5, 100 / 3]), np.array([100 / 3, 25 / 3, 8000 / 9])
    return ((np.stack([x, np.abs(x), x**2], axis=1) - mean) / np.sqrt(variance)).astype(np.float32)


def _net(hidden: tuple[int, ...], seed: int, **options: Any) -> NetModel:
    net = MLP([3, *hidden, 1], key=jax.random.key(seed))
    return as_model(net, likelihood="gaussian", **options)


def teacher_data(shared: tuple[Preset, int], case: Case) -> xr.DataTree:
    """The poster's three stages: noisy data, a teacher fitted to them, and its own data."""
    preset, seed = shared
    rng = np.random.default_rng(seed)
    x = rng.uniform(-10, 10, preset.num_rows)
    first = np.cos(x) / (np.abs(x) + 1) + case.offset + _FIRST_NOISE * rng.normal(size=len(x))
    # An ordinary net: this prior is too wide to matter.
    model = _net(case.hidden, seed, sigma=_FIRST_NOISE, prior=GaussianPrior(1000.0))
    teacher = train(
        model,
        features(x),
        first,
        key=jax.random.key(seed),
        epochs=math.ceil(preset.teacher_steps * _TEACHER_BATCH / len(x)),
        batch_size=_TEACHER_BATCH,
        learning_rate=_LEARNING_RATE,
        progress_bar=False,
    )
    # Midpoints of equal cells, so that a mean over the grid is one over x.
    grid = 20 * (np.arange(preset.grid_size) + 0.5) / preset.grid_size - 10
    inputs = features(np.concatenate([x, grid]))
    outputs = predict(model, teacher, inputs, batch_size=1024, progress_bar=False)
    at_rows, at_grid = np.split(outputs["predictions"]["mu"].values[0, 0], [len(x)])
    y = at_rows + NOISE * rng.normal(size=len(x))
    groups = {
        "rows": xr.Dataset({"x": ("row", x), "first": ("row", first), "y": ("row", y)}),
        "grid": xr.Dataset({"x": ("input", grid), "teacher": ("input", at_grid)}),
        "teacher": Labels().dataset(teacher.weights, ()),
    }
    return xr.DataTree.from_dict(groups)


def fit(shared: tuple[Preset, int], job: tuple[Run, xr.DataTree]) -> xr.DataTree:
    (preset, seed), (run, data) = shared, job
    case = preset.cases[run.case]
    teacher = {str(name): array.values for name, array in data["teacher"].to_dataset().items()}
    prior = GaussianPrior(case.prior_sd, center=teacher if run.prior == "teacher" else 0.0)
    # With few rows, each repeat has its own.
    first = run.repeat * case.num_rows % preset.num_rows
    rows = data["rows"].to_dataset().isel(row=slice(first, first + case.num_rows))
    seed += 1 + run.repeat
    vi = {"num_steps": case.vi_steps, "learning_rate": _LEARNING_RATE, "initial_sd": _INITIAL_SD}
    settings: dict[str, Any] = {
        "nuts": {"num_warmup": preset.nuts_samples, "num_samples": preset.nuts_samples},
        "vi": {"num_samples": preset.num_draws, "options": vi},
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        member = fit_priors(
            {run.prior: prior},
            features(rows["x"].values),
            rows["y"].values,
            model=_net(case.hidden, seed, sigma=NOISE, batch_size=preset.batch_size),
            seed=seed,
            method=run.method,
            predict_at=features(data["grid"].to_dataset()["x"].values),
            prior_predictive=preset.num_prior_draws,
            posterior_predictive=False,
            progress_bar=False,
            **settings.get(run.method, {}),
        )[run.prior]
    notices = dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning)
    return _summary(member, preset.num_draws, " ".join(notices))


def _summary(member: Any, num_draws: int, notices: str) -> xr.DataTree:
    """Some of the predictions, each weight's mean and sd, the check, and how the chains mixed."""
    groups, check = groups_of(member), ev.prior_conflict(member)
    draws, dims = groups["posterior"].astype(float), ["chain", "draw"]
    weights = xr.concat([draws.mean(dims), draws.std(dims, ddof=1)], "moment")
    mu = groups["predictions"]["mu"]
    # Without the chains' labels, those from different starts are compared too.
    r_hat = ev.convergence(mu.values)["r_hat"] if mu.sizes["chain"] > 1 else np.nan
    step = max(1, mu.sizes["chain"] * mu.sizes["draw"] // num_draws)
    verdict = {name: getattr(check, name) for name in ("p_value", "mcse", "statistic", "verdict")}
    summary = {
        "/": xr.Dataset(attrs={"warnings": notices, "r_hat": float(np.median(r_hat))}),
        "predictions": groups["predictions"].isel(draw=slice(None, None, step)),
        "weights": weights.assign_coords(moment=["mean", "sd"]),
        "check": check.table.assign_attrs(verdict),
    }
    return xr.DataTree.from_dict(summary)
