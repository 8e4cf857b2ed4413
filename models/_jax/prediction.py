"""A mixture of JAX nets as one compiled function."""

from dataclasses import dataclass, field
from typing import Any

import jax

from pp_bounded.models._net.data import Inputs
from pp_bounded.models._net.mode import Arrays
from pp_bounded.models._serving.detector import Layers
from pp_bounded.models._serving.predictor import Contents, Prediction, Predictor, Rules

from .model import NetModel
from .model import as_model as as_model

jax.tree_util.register_dataclass(Prediction)


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
class NetPredictor(Predictor):
    """It is a pytree. Passed to a jitted function as an argument, its draws are not compiled in."""

    _model: NetModel = field(metadata={"static": True})
    _layers: Layers | None = field(metadata={"static": True})
    _rules: Rules = field(metadata={"static": True})
    _contents: Contents

    def __call__(self, *args: Any, **kwargs: Any) -> Prediction:
        return Prediction._of(self._model._jit(_fields)(self, self._inputs(args, kwargs)))

    def export(self, *args: Any, **kwargs: Any) -> jax.export.Exported:
        """For any number of rows like these arguments. It gives the fields as a dict."""
        self(*args, **kwargs)
        (rows,) = jax.export.symbolic_shape("rows")
        shapes = Inputs(args, kwargs).map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jax.typeof(x).dtype)
        )
        fields = jax.jit(lambda *args, **kwargs: self._fields(self._inputs(args, kwargs)))
        try:
            return jax.export.export(fields)(*shapes.args, **shapes.kwargs)
        except TypeError as error:
            error.add_note("The number of rows is a symbol here: write x.shape[0] for len(x).")
            raise


def _fields(model: NetModel, predictor: NetPredictor, inputs: Inputs) -> Arrays:
    return predictor._fields(inputs)
