"""A model with its data and one prior."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import pp_bounded
from pp_bounded._arguments import check_names
from pp_bounded._io.groups import Request
from pp_bounded._io.inference_data import Groups, assemble, groups_of
from pp_bounded._workflow.bound import Bound, Model, WithPriors, with_priors
from pp_bounded.models._net.mode import Mode
from pp_bounded.models._net.model import BaseModel
from pp_bounded.models._net.priors import Prior

Start = Mode | Mapping[str, Any] | None
NETS = {"numpyro": "pp_bounded.models", "pyro": "pp_bounded.models.torch"}


class Problem(Bound):
    """One posterior."""

    @property
    def by_site(self) -> Mapping[str, Any]:
        return self.model.priors if isinstance(self.model, WithPriors) else {}

    @property
    def net(self) -> Any:
        model = self.model.model if isinstance(self.model, WithPriors) else self.model
        return model if isinstance(model, BaseModel) else None

    @property
    def structure(self) -> Any:
        return self.host.density.structure

    def seeded(self, key: Any) -> dict[str, Any]:
        """The key, as the argument that the model's library takes."""
        return {"seed" if self.library == "pyro" else "key": key}

    def some_draw(self) -> dict[str, Any]:
        """One point of the model's space, as a chain of one draw."""
        point = self.host.constrain(np.zeros((1, self.host.density.layout.size), np.float32))
        return {name: values[None] for name, values in point.items()}

    def predicted(self, groups: Groups, at: Any, key: Any, progress_bar: bool) -> Groups:
        """A fit's ``predictions``: at a net's inputs, or at another model's arguments."""
        if self.net:
            predict = importlib.import_module(NETS[self.library]).predict
            found = predict(self.net, assemble(groups), at, progress_bar=progress_bar)
            return groups_of(found) | self.new_inputs(at)
        options = {"model_kwargs": self.kwargs, "progress_bar": progress_bar, **self.seeded(key)}
        found = pp_bounded.predict(self.model, assemble(groups), *at, **options)
        return {"predictions": groups_of(found)["predictions"]}

    def new_inputs(self, at: Any) -> Groups:
        if not (self.net and hasattr(at, "__dlpack__")):
            return {}
        labels = Request(dims={"x": ["input"]}).labels(None)
        return {"predictions_constant_data": labels.dataset({"x": self.host.to_numpy(at)}, ())}

    def with_net(self, **changes: Any) -> "Problem":
        return replace(self, model=with_priors(self.net.replace(**changes), self.by_site))

    def check(self) -> None:
        """Refuse a problem that no gradient method can fit."""
        if not self.structure.latent and not self.structure.observed:
            raise ValueError("The model has no sites. Write it with numpyro.sample or pyro.sample.")
        if self.structure.objection:
            raise ValueError(self.structure.objection.replace("BoundedMALA", "this fit"))

    def start_values(self, start: Start) -> dict[str, Any]:
        """The checked values that ``start`` gives to latent sites."""
        values = start.weights if isinstance(start, Mode) else start
        if not isinstance(values, Mapping | None):
            raise TypeError(f"start must be a dict of site → value, not {type(start).__name__}.")
        check_names("start", values or {}, list(self.structure.latent))
        return dict(values or {})


def problems_of(
    priors: Mapping[str, Any], model: Model | None, args: tuple[Any, ...], kwargs: Any
) -> dict[str, Problem]:
    """A checked problem for each of the priors that :func:`fit_priors` was given."""
    if not isinstance(priors, Mapping) or not all(isinstance(name, str) for name in priors):
        raise TypeError("priors must be a dict of name → prior. Give the model as model=.")
    if not priors:
        raise ValueError("priors is empty. Supply at least one, as {name: prior}.")
    whole_models = [n for n, p in priors.items() if callable(p) and not hasattr(p, "log_prob")]
    if model is not None and len(whole_models) == len(priors):
        raise ValueError("Every prior is a model of its own, so leave model out.")
    problems = {}
    for name, prior in priors.items():
        if name in whole_models:
            own = prior
        elif isinstance(prior, Prior):
            if not isinstance(model, BaseModel):
                raise TypeError(f"The prior {name!r} is for a net. Pass model=as_model(net).")
            own = model.replace(prior=prior)
        elif not isinstance(prior, Mapping):
            raise TypeError(
                f"The prior {name!r} must be a model, a dict of site → distribution, or a net's "
                f"prior, not {prior!r}."
            )
        elif model is None:
            raise ValueError(f"The prior {name!r} replaces a model's own. Pass that as model=.")
        else:
            own = with_priors(model, prior)
        problems[name] = Problem.of(own, args, kwargs)
        problems[name].check()
    return problems
