"""Posteriors on public data that comes with scikit-learn and statsmodels, in NumPyro and in PyMC.

A model is written once, on the few operations that both libraries have. The first six of
``POSTERIORS`` were used to choose the sampler's defaults. The others set none.
"""

from collections.abc import Callable
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np


class Language(NamedTuple):
    """``draw(name, family, *parameters, size=, observed=)``, and what else a model computes with.

    ``recur(step, inputs, shared)`` applies ``step(last, input, shared)`` to each input, from one.
    """

    draw: Callable[..., Any]
    math: Any
    recur: Callable[..., Any]


class Posterior(NamedTuple):
    """``model(language, *data)``."""

    model: Callable[..., None]
    data: tuple[np.ndarray, ...]


def _table(name: str) -> Any:
    from statsmodels import datasets

    return getattr(datasets, name).load_pandas().data


def _linear(lang: Language, x: Any, y: Any) -> None:
    mean = lang.draw("a", "Normal", 0.0, 100.0) + x @ lang.draw(
        "b", "Normal", 0, 10, size=x.shape[1]
    )
    lang.draw("y", "Normal", mean, lang.draw("sd", "HalfNormal", 100.0), observed=y)


def sunspots() -> Posterior:
    """An autoregression of order five on 309 yearly counts."""
    rows = np.lib.stride_tricks.sliding_window_view(_table("sunspots")["SUNACTIVITY"], 6)
    return Posterior(_linear, (rows[:, :5].copy(), rows[:, 5].copy()))


def garch() -> Posterior:
    """GARCH(1, 1) on 202 quarters of growth in the United States."""

    def model(lang: Language, y: Any) -> None:
        mean, floor = lang.draw("mean", "Normal", 0.0, 5.0), lang.draw("floor", "HalfNormal", 1.0)
        total, share = (lang.draw(name, "Beta", 2.0, 2.0) for name in ("total", "share"))
        shocks = floor + total * share * (y[:-1] - mean) ** 2
        variances = lang.recur(
            lambda last, new, kept: new + kept * last, shocks, total * (1 - share)
        )
        lang.draw("y", "Normal", mean, lang.math.sqrt(variances), observed=y[1:])

    return Posterior(model, (100 * np.diff(np.log(_table("macrodata")["realgdp"])),))


def firms() -> Posterior:
    """Grunfeld's investments of 11 firms, with centred varying intercepts and slopes."""

    def model(lang: Language, firm: Any, x: Any, y: Any) -> None:
        a, b = (
            lang.draw(
                name,
                "Normal",
                lang.draw(f"{name}_mean", "Normal", 0.0, 5.0),
                lang.draw(f"{name}_sd", "HalfNormal", 2.0),
                size=11,
            )
            for name in "ab"
        )
        lang.draw(
            "y", "Normal", a[firm] + b[firm] * x, lang.draw("sd", "HalfNormal", 1.0), observed=y
        )

    table = _table("grunfeld")
    x, y = (np.log(table[name].to_numpy()) for name in ("capital", "invest"))
    return Posterior(model, (table["firm"].factorize()[0], x - x.mean(), y))


def nile() -> Posterior:
    """100 yearly flows about a level that is a random walk, not centred."""

    def model(lang: Language, y: Any) -> None:
        steps = lang.draw("pace", "HalfNormal", 100.0) * lang.draw("z", "Normal", 0, 1, size=100)
        level = lang.draw("first", "Normal", 1000.0, 500.0) + lang.math.cumsum(steps)
        lang.draw("y", "Normal", level, lang.draw("sd", "HalfNormal", 300.0), observed=y)

    return Posterior(model, (_table("nile")["volume"].to_numpy(),))


def _standardised(table: Any) -> np.ndarray:
    values = np.asarray(table, float)
    return (values - values.mean(axis=0)) / values.std(axis=0)


def tumours() -> Posterior:
    """A logistic regression of 569 diagnoses on 30 correlated measurements."""
    from sklearn.datasets import load_breast_cancer

    def model(lang: Language, x: Any, y: Any) -> None:
        logits = lang.draw("a", "Normal", 0.0, 5.0) + x @ lang.draw("b", "Normal", 0, 1, size=30)
        lang.draw("y", "Bernoulli", logits, observed=y)

    x, y = load_breast_cancer(return_X_y=True)
    return Posterior(model, (_standardised(x), y))


def engel() -> Posterior:
    """235 households' spending on food, with Student's errors that grow with the income."""

    def model(lang: Language, x: Any, y: Any) -> None:
        mean = lang.draw("a", "Normal", 0.0, 200.0) + lang.draw("b", "Normal", 0.0, 1.0) * x
        sd = lang.draw("sd", "HalfNormal", 200.0) * (x / 1000) ** lang.draw("p", "Normal", 0.0, 1.0)
        lang.draw("y", "StudentT", lang.draw("df", "Gamma", 2.0, 0.1), mean, sd, observed=y)

    table = _table("engel")
    return Posterior(model, (table["income"].to_numpy(), table["foodexp"].to_numpy()))


def pacific() -> Posterior:
    """732 sea temperatures, with crossed effects of 61 years and 12 months, not centred."""

    def model(lang: Language, y: Any) -> None:
        year, month = (
            lang.draw(f"{name}_sd", "HalfNormal", 3.0) * lang.draw(name, "Normal", 0, 1, size=size)
            for name, size in (("year", 61), ("month", 12))
        )
        mean = lang.draw("mean", "Normal", 20.0, 10.0) + year[:, None] + month
        lang.draw("y", "Normal", mean, lang.draw("sd", "HalfNormal", 2.0), observed=y)

    return Posterior(model, (_table("elnino").drop(columns="YEAR").to_numpy(),))


def affairs() -> Posterior:
    """A logistic regression of 6,366 answers to Fair's survey, in raw units."""

    def model(lang: Language, x: Any, y: Any) -> None:
        logits = lang.draw("a", "Normal", 0.0, 5.0) + x @ lang.draw("b", "Normal", 0, 2, size=8)
        lang.draw("y", "Bernoulli", logits, observed=y)

    table = _table("fair")
    y = (table.pop("affairs") > 0).to_numpy(int)
    return Posterior(model, (table.to_numpy(float), y))


def counties() -> Posterior:
    """Deaths from breast cancer in 301 counties, whose log rates are centred."""

    def model(lang: Language, women: Any, y: Any) -> None:
        mean, sd = lang.draw("mean", "Normal", -5.0, 3.0), lang.draw("sd", "HalfNormal", 1.0)
        rates = lang.math.exp(lang.draw("rate", "Normal", mean, sd, size=len(y)))
        lang.draw("y", "Poisson", women * rates, observed=y)

    table = _table("cancer")
    return Posterior(model, (table["population"].to_numpy(), table["cancer"].to_numpy(int)))


def strikes() -> Posterior:
    """A gamma regression of 62 strikes' lengths on industrial production."""

    def model(lang: Language, x: Any, y: Any) -> None:
        mean = lang.draw("a", "Normal", 0.0, 10.0) + lang.draw("b", "Normal", 0.0, 20.0) * x
        shape = lang.draw("shape", "HalfNormal", 5.0)
        lang.draw("y", "Gamma", shape, shape * lang.math.exp(-mean), observed=y)

    table = _table("strikes")
    return Posterior(model, (table["iprod"].to_numpy(), table["duration"].to_numpy()))


def pixels() -> Posterior:
    """100,000 pixels of a photograph, each regressed on eight that come before it."""
    from sklearn.datasets import load_sample_image

    grey = load_sample_image("china.jpg").mean(axis=2)
    rows = np.lib.stride_tricks.sliding_window_view(grey, (3, 3)).reshape(-1, 9)[::2][:100_000]
    return Posterior(_linear, (rows[:, :8].copy(), rows[:, 8].copy()))


def visits() -> Posterior:
    """Visits to a doctor in RAND's experiment, with an effect for each of 5,048 rows."""

    def model(lang: Language, x: Any, y: Any) -> None:
        own = lang.draw("sd", "HalfNormal", 1.0) * lang.draw("z", "Normal", 0, 1, size=len(y))
        mean = lang.draw("a", "Normal", 0.0, 2.0) + x @ lang.draw("b", "Normal", 0, 1, size=9)
        lang.draw("y", "Poisson", lang.math.exp(mean + own), observed=y)

    table = _table("randhie")[::4]
    return Posterior(model, (_standardised(table.drop(columns="mdvis")), table["mdvis"].to_numpy()))


POSTERIORS = {
    make.__name__: make
    for make in (
        sunspots, garch, firms, nile, pacific, visits,
        tumours, engel, affairs, counties, strikes, pixels,
    )
}  # fmt: skip


def in_numpyro(posterior: Posterior) -> Callable[..., None]:
    """A model that takes the data as its arguments."""
    import jax
    import numpyro

    def draw(name: str, family: str, *parameters: Any, size: int = 0, observed: Any = None) -> Any:
        family = family.replace("Bernoulli", "BernoulliLogits")
        law = getattr(numpyro.distributions, family)(*parameters)
        return numpyro.sample(name, law.expand([size]) if size else law, obs=observed)

    def recur(step: Any, inputs: Any, shared: Any) -> Any:
        return jax.lax.scan(lambda last, new: (step(last, new, shared),) * 2, 1.0, inputs)[1]

    return lambda *data: posterior.model(Language(draw, jax.numpy, recur), *data)


def in_pyro(posterior: Posterior) -> tuple[Callable[..., None], list[Any]]:
    """The model, and its data as tensors."""
    import pyro
    import torch

    def draw(name: str, family: str, *parameters: Any, size: int = 0, observed: Any = None) -> Any:
        kind = getattr(pyro.distributions, family)
        numbers = [p if torch.is_tensor(p) else float(p) for p in parameters]
        law = kind(logits=numbers[0]) if family == "Bernoulli" else kind(*numbers)
        observed = None if observed is None else observed.float()
        return pyro.sample(name, law.expand([size]) if size else law, obs=observed)

    def recur(step: Any, inputs: Any, shared: Any) -> Any:
        values = accumulate(inputs, lambda last, new: step(last, new, shared), initial=1.0)
        return torch.stack(list(values)[1:])

    math = SimpleNamespace(sqrt=torch.sqrt, exp=torch.exp, cumsum=lambda x: x.cumsum(0))
    data = [
        torch.tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else None)
        for x in map(np.array, posterior.data)
    ]
    return lambda *data: posterior.model(Language(draw, math, recur), *data), data


def in_pymc(posterior: Posterior) -> Any:
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    def draw(name: str, family: str, *parameters: Any, size: int = 0, observed: Any = None) -> Any:
        if family == "Bernoulli":
            return pm.Bernoulli(name, logit_p=parameters[0], observed=observed)
        if family == "StudentT":
            named = dict(zip(("nu", "mu", "sigma"), parameters, strict=True))
            return pm.StudentT(name, **named, observed=observed)
        return getattr(pm, family)(name, *parameters, shape=size or None, observed=observed)

    def recur(step: Any, inputs: Any, shared: Any) -> Any:
        first = pt.constant(1.0, dtype="float64")
        return pytensor.scan(
            lambda new, last, kept: step(last, new, kept),
            inputs,
            first,
            shared,
            return_updates=False,
        )

    with pm.Model() as model:
        posterior.model(Language(draw, pt, recur), *posterior.data)
    return model
