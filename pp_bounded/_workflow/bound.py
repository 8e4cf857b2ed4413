"""A model of either host, with other priors and with its arguments."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import xarray as xr

from pp_bounded._host import Host, Sites
from pp_bounded._io.groups import Request, model_groups
from pp_bounded._io.inference_data import DRAWS, Groups, storable
from pp_bounded._io.simulated import Simulator, simulation, simulator_of
from pp_bounded._progress import late_bars

Model = Callable[..., Any]

REPLACED = "replaced_prior"
"""The attribute of a site in ``posterior`` that was fitted under another prior than the model's."""


class _Reached(Exception):
    """A model has come to its first site, in the library that the exception names."""


def library_of(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """``"numpyro"`` or ``"pyro"``. A library that the program has not imported stays so."""
    if not callable(model):
        raise TypeError(f"model must be a NumPyro or Pyro model, not {type(model).__name__}.")
    loaded = [name for name in ("numpyro", "pyro") if f"{name}.primitives" in sys.modules]
    if len(loaded) == 1:
        return loaded[0]

    def stop(library: str, site: Any) -> None:
        raise _Reached(library)

    try:
        with ExitStack() as stack:
            for name in loaded:
                stack.enter_context(simulation(name).Intercepting(partial(stop, name)))
            if "numpyro" in loaded:
                stack.enter_context(sys.modules["numpyro"].handlers.seed(rng_seed=0))
            model(*args, **kwargs)
    except _Reached as reached:
        return str(reached)
    raise ValueError("The model has no sites. Write it with numpyro.sample or pyro.sample.")


@dataclass(frozen=True, eq=False)
class WithPriors:
    """See :func:`with_priors`."""

    model: Model
    priors: Mapping[str, Any]
    library: str

    @property
    def __wrapped__(self) -> Model:
        return self.model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        latent = []

        def change(site: Any) -> None:
            if site["is_observed"]:
                return
            latent.append(name := site["name"])
            if name in self.priors and site["value"] is not None:
                raise ValueError(
                    f"The prior of {name!r} cannot be replaced from outside, as in a scan. Give "
                    "one model for each prior."
                )
            if name in self.priors:
                site["fn"] = _shaped_like(self.priors[name], site["fn"], name)

        with simulation(self.library).Intercepting(change):
            result = self.model(*args, **kwargs)
        if unknown := sorted(set(self.priors) - set(latent)):
            raise ValueError(
                f"The model has no latent sites {unknown} in {self.library}. Give priors for any "
                f"of {latent}, as distributions of the model's own library."
            )
        return result


def with_priors(model: Model, priors: Mapping[str, Any]) -> Model:
    """The model with other priors at some sites: site → a distribution of the model's library.

    Each distribution is broadcast to its site's shape.
    """
    if not isinstance(priors, Mapping) or not all(hasattr(d, "to_event") for d in priors.values()):
        raise TypeError(
            f"priors must be a dict of site → NumPyro or Pyro distribution, not {priors!r}."
        )
    if not priors:
        return model
    numpyro = sys.modules.get("numpyro.distributions")
    first = next(iter(priors.values()))
    library = "numpyro" if numpyro and isinstance(first, numpyro.Distribution) else "pyro"
    return WithPriors(model, dict(priors), library)


def without_prior(model: Model, name: str, library: str) -> Model:
    """The model with a prior at one site that is flat over its support."""

    def flatten(site: Any) -> None:
        if site["name"] == name:
            site["fn"] = site["fn"].mask(False)

    def flat(*args: Any, **kwargs: Any) -> Any:
        with simulation(library).Intercepting(flatten):
            return model(*args, **kwargs)

    return flat


def _shaped_like(new: Any, old: Any, name: str) -> Any:
    """A site's new distribution in the shape of its old one."""
    shape = (*old.batch_shape, *old.event_shape)
    new_event, old_event = len(new.event_shape), len(old.event_shape)
    batch_dim = len(shape) - new_event
    sizes = zip(new.batch_shape[::-1], shape[:batch_dim][::-1], strict=False)
    if (
        new_event > old_event
        or len(new.batch_shape) > batch_dim
        or tuple(new.event_shape) != shape[batch_dim:]
        or any(size not in (1, wanted) for size, wanted in sizes)
    ):
        raise ValueError(
            f"The new prior of {name!r} has batch shape {tuple(new.batch_shape)} and event shape "
            f"{tuple(new.event_shape)}, but the site has {tuple(old.batch_shape)} and "
            f"{tuple(old.event_shape)}. Give a distribution that broadcasts to the site's, or a "
            "model of its own."
        )
    return new.expand(shape[:batch_dim]).to_event(old_event - new_event)


@dataclass(frozen=True, eq=False)
class Bound:
    """A model with its arguments."""

    model: Model
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    library: str

    @classmethod
    def of(cls, model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Self:
        library = library_of(model, args, kwargs or {})
        args, keywords = simulation(library).placed((args, dict(kwargs or {})))
        return cls(model, args, keywords, library)

    @cached_property
    def host(self) -> Host:
        return simulation(self.library).host_of(self.model, self.args, self.kwargs)

    @property
    def simulator(self) -> Simulator:
        return simulator_of(self.host)

    def _positional(self) -> dict[str, Any]:
        """The positional arguments, under the names of the model's parameters."""
        try:
            names = [
                name
                for name, parameter in inspect.signature(self.model).parameters.items()
                if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            ]
        except ValueError:
            names = []
        names += [f"argument_{place}" for place in range(len(names), len(self.args))]
        return dict(zip(names, self.args, strict=False))

    def inputs(self) -> dict[str, np.ndarray]:
        """The array arguments that are not observations, or their masks or scales, by name."""
        positional, inputs = self._positional(), {}
        before = self.simulator.observations()
        for name, value in (positional | dict(self.kwargs)).items():
            if not hasattr(value, "__dlpack__") or name in self.host.density.structure.dims:
                continue
            array = value if isinstance(value, np.ndarray) else self.host.to_numpy(value)
            if array.dtype.kind not in "biuf" or not array.ndim:
                continue
            # An argument that feeds an observed site, even as obs=log(z), is no input: the
            # association of the data with themselves would look like a conflict.
            rolled = {name: value[np.roll(np.arange(len(array)), 1)]}
            if name in positional:
                changed = replace(self, args=tuple((positional | rolled).values()))
            else:
                changed = replace(self, kwargs={**self.kwargs, **rolled})
            try:
                after = changed.simulator.observations()
            except (ValueError, RuntimeError):
                # Its rows cannot trade places, as those of a covariance matrix cannot.
                after = before
            pairs = zip(before, after, strict=True)
            if all(
                np.array_equal(a[site], b[site], equal_nan=True) for a, b in pairs for site in a
            ):
                inputs[name] = array
        return inputs

    def request(self, groups: Mapping[str, Any], key: Any) -> Request:
        """The groups that a caller asked for, with the inputs unless it named them itself."""
        request = Request.of(groups, key)
        if request.constant_data is None:
            request = replace(request, constant_data=self.inputs())
        return request

    def data_groups(self, request: Request) -> Groups:
        """``observed_data`` and ``constant_data``."""
        bare = Request(constant_data=request.constant_data)
        return model_groups(self.host, {}, request.labels(self.host), bare)

    def groups(self, fit: Groups, request: Request, progress_bar: bool) -> Groups:
        """What the request adds to a fit's groups, under the fit's own labels."""
        structure, posterior = self.host.density.structure, fit["posterior"]
        draws = draws_of(posterior, structure.latent)
        request.check(structure, draws)
        if request.log_prior or request.prior_predictive:
            self.check_priors(posterior, draws)
        labels = request.labels(self.host)
        for group in (posterior, fit.get("observed_data", xr.Dataset())):
            labels.adopt(group)
        # Rounding that was too coarse for the fit would spoil its densities too.
        wide = fit.get("region", posterior).attrs.get("precision") == "float64"
        wide &= self.host.density.layout.dtype.itemsize < 8
        setting = self.host.widened() if wide else nullcontext(self.host)
        with late_bars(shown=progress_bar), setting as host:
            added = model_groups(host, draws, labels, request)
        for name in {"log_likelihood", "log_prior", "posterior_predictive"} & set(added):
            added[name] = along(posterior, added[name])
        labels.warn_of_unused()
        return added

    def check_priors(self, posterior: xr.Dataset, needed: Iterable[str]) -> None:
        """Refuse to use the priors of these sites, if the fit had others."""
        own = getattr(self.model, "priors", ())
        if missing := [
            n for n in needed if n not in own and REPLACED in posterior[storable(n)].attrs
        ]:
            raise ValueError(
                f"The fit had other priors for {missing} than this model has. Pass the model as "
                "with_priors(model, priors), with that one fit."
            )


def draws_of(posterior: xr.Dataset, names: Iterable[str]) -> Sites:
    present = (name for name in names if storable(name) in posterior)
    return {name: posterior[storable(name)].transpose(*DRAWS, ...).values for name in present}


def along(posterior: xr.Dataset, group: xr.Dataset) -> xr.Dataset:
    """With the labels of the posterior's chains and draws, a mixture's weights among them."""
    marks = {n: c.variable for n, c in posterior.coords.items() if c.dims and {*c.dims} <= {*DRAWS}}
    return group.assign_coords(marks)
