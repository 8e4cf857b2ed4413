"""The conflict study's data and fits, each reduced to what the report needs."""

import math
import warnings
from functools import cached_property
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpyro.diagnostics import split_gelman_rubin

from pp_bounded import evaluation as ev
from pp_bounded._io.inference_data import groups_of
from pp_bounded.models import MLP, GaussianPrior, NetModel, as_model, fit_priors, predict, train

from .plan import INITIAL_SD, NOISE, Preset, Run

_FIRST_NOISE = 0.5
_TEACHER_BATCH = 100
_LEARNING_RATE = 0.01
_BETA = 2.0


def curve(x: np.ndarray) -> np.ndarray:
    return np.cos(x) / (np.abs(x) + 1) + 100


def features(x: np.ndarray) -> np.ndarray:
    """x, |x| and x², standardised by their moments under U[−10, 10]."""
    mean, variance = np.array([0, 5, 100 / 3]), np.array([100 / 3, 25 / 3, 8000 / 9])
    return ((np.stack([x, np.abs(x), x**2], axis=1) - mean) / np.sqrt(variance)).astype(np.float32)


class Fitter:
    """Makes the data and the fits of one preset and seed. All fits share one compiled model."""

    def __init__(self, preset: Preset, seed: int) -> None:
        self.preset, self.seed = preset, seed
        self.teacher_key, self.start_key, self.fit_key = jax.random.split(jax.random.key(seed), 3)

    def data(self) -> xr.DataTree:
        """The poster's three stages: noisy data, a teacher fitted to them, and its own data."""
        preset, rng = self.preset, np.random.default_rng(self.seed)
        x = rng.uniform(-10, 10, preset.num_rows)
        first = curve(x) + _FIRST_NOISE * rng.normal(size=len(x))
        # An ordinary net: this prior is too wide to matter.
        model = self._net(self.teacher_key, sigma=_FIRST_NOISE, prior=GaussianPrior(1000.0))
        teacher = train(
            model,
            features(x),
            first,
            key=self.teacher_key,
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
            "grid": xr.Dataset(
                {
                    "x": ("input", grid),
                    "curve": ("input", curve(grid)),
                    "teacher": ("input", at_grid),
                }
            ),
            "teacher": xr.Dataset(
                {
                    name: ([f"{name}_dim_{axis}" for axis in range(value.ndim)], np.asarray(value))
                    for name, value in teacher.weights.items()
                }
            ),
        }
        return xr.DataTree.from_dict(groups)

    def fit(self, run: Run, data: xr.DataTree, earlier: xr.DataTree | None) -> xr.DataTree:
        """``earlier`` is the VI fit at whose mean a sampler starts."""
        preset, case = self.preset, run.case
        teacher = _arrays(data["teacher"].to_dataset())
        prior = GaussianPrior(case.prior_sd, center=teacher if run.prior == "teacher" else 0.0)
        # With few rows, each repeat has its own.
        first = run.repeat * case.num_rows % preset.num_rows
        rows = data["rows"].to_dataset().isel(row=slice(first, first + case.num_rows))
        checked = case.checked and (run.repeat == 0 or first > 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            member = fit_priors(
                {run.prior: prior},
                features(rows["x"].values),
                rows["y"].values,
                model=self._student,
                key=jax.random.fold_in(self.fit_key, run.repeat),
                predict_at=features(data["grid"].to_dataset()["x"].values),
                prior_predictive=checked and preset.num_prior_draws,
                posterior_predictive=False,
                progress_bar=False,
                **self._method(run, teacher, earlier),
            )[run.prior]
        summary = _summary(groups_of(member))
        if checked:
            check = ev.prior_conflict(member, ["mean", "spread", "association"])
            summary["check"] = check.table.assign_attrs(
                p_value=check.p_value,
                mcse=check.mcse,
                statistic=check.statistic,
                verdict=check.verdict,
            )
        notices = dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning)
        summary["/"] = xr.Dataset(attrs={"warnings": " ".join(notices)})
        return xr.DataTree.from_dict(summary)

    def _method(self, run: Run, teacher: dict[str, Any], earlier: Any) -> dict[str, Any]:
        preset, case = self.preset, run.case
        if earlier is not None:
            return {
                "method": "bounded_mala",
                "start": _arrays(earlier["weights"].to_dataset().sel(moment="mean")),
                "options": {"beta": _BETA, "num_steps": preset.langevin_steps},
                "num_warmup": preset.num_warmup,
                "num_samples": preset.num_samples,
                "num_chains": preset.num_chains,
                "thinning": max(1, preset.num_chains * preset.num_samples // preset.num_draws),
            }
        fresh = self._net(jax.random.fold_in(self.start_key, run.repeat), sigma=NOISE).weights
        return {
            "method": "vi",
            "start": teacher if case.at_teacher else fresh,
            "num_samples": preset.num_draws,
            "options": {
                "num_steps": case.num_steps,
                "learning_rate": _LEARNING_RATE,
                "initial_sd": INITIAL_SD,
                "kl_scale": case.kl_scale,
            },
        }

    @cached_property
    def _student(self) -> NetModel:
        return self._net(self.start_key, sigma=NOISE, batch_size=self.preset.batch_size)

    def _net(self, key: jax.Array, **options: Any) -> NetModel:
        return as_model(MLP([3, *self.preset.hidden, 1], key=key), likelihood="gaussian", **options)


def _arrays(group: xr.Dataset) -> dict[str, np.ndarray]:
    return {str(name): array.values for name, array in group.items()}


def _summary(groups: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """The predictions, each weight's mean and sd, and how the method fared."""
    summary = {"predictions": groups["predictions"]}
    if "variational" in groups:
        return summary | {"weights": groups["variational"], "optimization": groups["optimization"]}
    draws, dims = groups["posterior"].astype(float), ["chain", "draw"]
    weights = xr.concat([draws.mean(dims), draws.std(dims, ddof=1)], "moment")
    r_hat = split_gelman_rubin(groups["predictions"]["mu"].values.astype(float))
    sampler = groups["region"][["acceptance", "contact"]].assign(r_hat=("input", r_hat))
    return summary | {
        "weights": weights.assign_coords(moment=["mean", "sd"]),
        "sampler": sampler.drop_attrs(),
    }
