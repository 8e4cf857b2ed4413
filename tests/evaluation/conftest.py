import numpy as np
import pytest
import xarray as xr


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def make_idata():
    """Inference data of the installed ArviZ generation, from group → variable → array.

    With `weight`, each chain is a mode of its own unless `mode` says otherwise.
    """
    import arviz

    def dims_of(group, name, ndim):
        if group in ("observed_data", "constant_data"):
            lead = []
        else:
            lead = ["chain"] if group in ("region", "center", "scale") else ["chain", "draw"]
            lead = ["chain"] if group == "unconstrained_center" else lead
        if group == "predictions":
            return [*lead, "input", "class"][:ndim]
        return lead + [f"{name}_dim_{axis}" for axis in range(ndim - len(lead))]

    def make(weight=None, mode=None, region_kind="ball", **groups):
        datasets = {}
        for group, variables in groups.items():
            dataset = xr.Dataset(
                {name: (dims_of(group, name, np.ndim(a)), a) for name, a in variables.items()},
                attrs={"region": region_kind} if group == "region" else {},
            )
            if weight is not None and dataset.sizes.get("chain") == len(weight):
                modes = np.arange(len(weight)) if mode is None else mode
                dataset = dataset.assign_coords(
                    mode=("chain", modes), chain_weight=("chain", weight)
                )
            datasets[group] = dataset
        if arviz.__version__.startswith("0."):
            return arviz.InferenceData(**datasets)
        return xr.DataTree.from_dict(datasets)

    return make


@pytest.fixture
def hull():
    """Three members' class probabilities, each laid out (chain, draw, class)."""
    vertices = [(0.8, 0.15, 0.03, 0.02), (0.6, 0.32, 0.05, 0.03), (0.7, 0.12, 0.16, 0.02)]
    return [np.array(vertex)[None, None] for vertex in vertices]


@pytest.fixture
def autoregressive(rng):
    """Stationary AR(1) chains of unit variance, laid out (chain, draw, ...)."""

    def make(rho, shape):
        values = rng.normal(size=shape)
        for step in range(1, shape[1]):
            values[:, step] = rho * values[:, step - 1] + np.sqrt(1 - rho**2) * values[:, step]
        return values

    return make


@pytest.fixture
def close_figures():
    import matplotlib.pyplot as plt

    yield
    plt.close("all")
