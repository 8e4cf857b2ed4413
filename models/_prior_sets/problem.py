"""A model with its data and one prior: what :func:`fit_priors` needs of NumPyro or of Pyro."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from pp_bounded._arguments import check_names
from pp_bounded._host import Host, Sites
from pp_bounded._io.groups import Groups, Request
from pp_bounded._io.labels import Labels
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._net.priors import Prior

Model = Callable[..., Any]
Start = Mode | Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class Problem(ABC):
    """One posterior. A net's ``model`` has its prior already, unless that is given by site."""

    model: Model
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    by_site: Mapping[str, Any]

    library: ClassVar[str]
    distribution: ClassVar[type]
    arrays: ClassVar[tuple[type, ...]]

    @classmethod
    def each(
        cls, priors: Mapping[str, Any], model: Model | None, args: tuple[Any, ...], kwargs: Any
    ) -> dict[str, Self]:
        """A checked problem for each of the priors that :func:`fit_priors` was given."""
        if not isinstance(priors, Mapping) or not all(isinstance(name, str) for name in priors):
            raise TypeError("priors must be a dict of name → prior. Give the model as model=.")
        if not priors:
            raise ValueError("priors is empty. Supply at least one, as {name: prior}.")
        whole_models = [
            name for name, p in priors.items() if callable(p) and not hasattr(p, "log_prob")
        ]
        if model is not None and len(whole_models) == len(priors):
            raise ValueError("Every prior is a model of its own, so leave model out.")
        shared = None if model is None else cls.of(model, args, kwargs)
        problems = {}
        for name, prior in priors.items():
            if name in whole_models:
                problems[name] = cls.of(prior, args, kwargs)
                continue
            if isinstance(prior, Prior):
                if not isinstance(model, BaseModel):
                    raise TypeError(f"The prior {name!r} is for a net. Pass model=as_model(net).")
            elif not isinstance(prior, Mapping) or not all(
                isinstance(value, cls.distribution) for value in prior.values()
            ):
                raise TypeError(
                    f"The prior {name!r} must be a model, a dict of site → {cls.library} "
                    f"distribution, or a net's prior, not {prior!r}. NumPyro takes key=, and Pyro "
                    "takes seed=."
                )
            if shared is None:
                raise ValueError(f"The prior {name!r} replaces a model's own. Pass that as model=.")
            problems[name] = shared.with_prior(prior)
        for problem in problems.values():
            problem.check()
        return problems

    @classmethod
    def of(cls, model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Self:
        """The model under its own prior."""
        if not callable(model):
            raise TypeError(f"model must be a {cls.library} model, not {type(model).__name__}.")
        return cls(model, args, dict(kwargs or {}), {})

    def with_prior(self, prior: Prior | Mapping[str, Any]) -> Self:
        if isinstance(prior, Prior):
            return replace(self, model=self.net.replace(prior=prior))
        return replace(self, by_site=prior)

    @abstractmethod
    def host(self, key: Any = None, temperature: float = 1.0, strategy: Any = None) -> Host: ...

    @staticmethod
    @abstractmethod
    def keys(key: Any, number: int) -> tuple[Any, Any, Any]:
        """Keys for the fit, the export and the predictions, apart from those of other numbers."""

    @abstractmethod
    def first_point(self, key: Any, values: Mapping[str, Any]) -> Any:
        """Unconstrained values by site: those given in the model's own space, or the prior's."""

    @abstractmethod
    def predictions(
        self, draws: Sites, args: tuple[Any, ...], key: Any, window: slice, length: int
    ) -> Sites:
        """For each draw, the observed sites drawn anew at other arguments."""

    @abstractmethod
    def derivatives(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gradients and Hessians of parts of the potential, laid out (position, part, ...).

        The first part is the likelihood, and the others are the latent sites' priors.
        """

    @abstractmethod
    def net_predictions(self, idata: Any, x: Any, *, progress_bar: bool) -> Any: ...

    @abstractmethod
    def sample_net(self, key: Any, **options: Any) -> Any: ...

    @property
    def net(self) -> Any:
        return self.model if isinstance(self.model, BaseModel) else None

    @property
    def structure(self) -> Any:
        return self.host().density.structure

    def check(self) -> None:
        """Refuse a problem that no gradient method can fit."""
        structure = self.structure
        if not structure.latent and not structure.observed:
            raise ValueError(
                f"The model has no {self.library} sites. NumPyro takes key=, and Pyro takes seed=."
            )
        if structure.objection:
            raise ValueError(structure.objection.replace("BoundedMALA", "this fit"))

    def start_values(self, start: Start) -> dict[str, Any]:
        """The checked values that ``start``, or else a net, gives to latent sites."""
        if isinstance(start, Mode):
            start = start.weights
        if not isinstance(start, Mapping | None):
            raise TypeError(f"start must be a dict of site → value, not {type(start).__name__}.")
        values = (self.net.weights if self.net else {}) | dict(start or {})
        check_names("start", values, list(self.structure.latent))
        return values

    def named_arguments(self) -> dict[str, Any]:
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
        """The array arguments that are not observations or their masks, by name."""
        host, positional = self.host(), self.named_arguments()
        given: dict[str, Any] = positional | dict(self.kwargs)
        if self.net:
            x = given["x"]
            return {"x": host.to_numpy(x)} if isinstance(x, self.arrays) or np.ndim(x) == 2 else {}
        observed, inputs = host.observations(), {}
        for name, value in given.items():
            if not isinstance(value, self.arrays) or name in self.structure.dims:
                continue
            array = value if isinstance(value, np.ndarray) else host.to_numpy(value)
            if array.dtype.kind not in "biuf" or not array.ndim:
                continue
            # An argument that feeds an observed site, even as obs=log(z), is no input: the
            # association of the data with themselves would look like a conflict.
            rolled = {name: given[name][np.roll(np.arange(len(array)), 1)]}
            if name in positional:
                changed = replace(self, args=tuple((positional | rolled).values()))
            else:
                changed = replace(self, kwargs={**self.kwargs, **rolled})
            after = changed.host().observations()
            if all(np.array_equal(v, after[site], equal_nan=True) for site, v in observed.items()):
                inputs[name] = array
        return inputs

    def request(self, groups: Mapping[str, Any], key: Any) -> Request:
        """The groups that a caller asked for, with the inputs unless it named them itself."""
        request = Request.of(groups, key)
        if request.constant_data is None:
            request = replace(request, constant_data=self.inputs())
        return request

    def check_new_inputs(self, predict_at: Any) -> None:
        if predict_at is None:
            return
        if self.net:
            if "frozen" in self.kwargs:
                raise ValueError("To predict, put frozen in the model: model.replace(mode=mode).")
            return
        if not isinstance(predict_at, tuple):
            raise TypeError(
                "predict_at must be a tuple of the model's arguments, such as (new_x,)."
            )
        old, new = self.host().density, replace(self, args=predict_at).host().density
        if given := [name for name in old.structure.observed if name in new.structure.observed]:
            raise ValueError(
                f"With predict_at the model does not draw {given}. Leave their data out."
            )
        before, after = (
            {name: part.stop - part.start for name, part in d.slices.items()} for d in (old, new)
        )
        if changed := [name for name in before if after.get(name, before[name]) != before[name]]:
            raise ValueError(
                f"The latent site {changed[0]!r} changes shape with the inputs, so its draws do "
                f"not carry over to predict_at. Predict with {self.library}'s Predictive."
            )

    def new_inputs(self, predict_at: Any) -> Groups:
        if not self.net or not (isinstance(predict_at, self.arrays) or np.ndim(predict_at) == 2):
            return {}
        x = self.host().to_numpy(predict_at)
        return {"predictions_constant_data": Labels(dims={"x": ["input"]}).dataset({"x": x}, ())}


def check_replaced(names: Any, latent: list[str]) -> None:
    if unknown := sorted(set(names) - set(latent)):
        raise ValueError(
            f"The model has no latent sites {unknown}. Give priors for any of {latent}."
        )


def shaped_like(new: Any, old: Any, name: str) -> Any:
    """A site's new distribution in the shape of its old one, in either library."""
    shape, (new_event, old_event) = (
        (*old.batch_shape, *old.event_shape),
        (len(d.event_shape) for d in (new, old)),
    )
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
