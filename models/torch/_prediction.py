"""A mixture of torch nets as one module."""

import copy
from collections.abc import Iterable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from pp_bounded._arguments import PathLike
from pp_bounded.models._serving.detector import Layers
from pp_bounded.models._serving.predictor import Contents, Prediction, Predictor, Rules

from ._model import NetModel
from ._model import as_model as as_model


class NetPredictor(nn.Module, Predictor):
    """The draws are buffers, which follow ``.to()``."""

    __repr__ = Predictor.__repr__

    def __init__(
        self, model: NetModel, layers: Layers | None, rules: Rules, contents: Contents
    ) -> None:
        super().__init__()
        self._model, self._layers, self._rules = model, layers, rules
        leaves, self._structure = pytree.tree_flatten(contents)
        for number, leaf in enumerate(leaves):
            self.register_buffer(f"array_{number}", leaf)
        self.eval()._take(model._network.signature.parameters.values())

    def _take(self, parameters: Iterable[Parameter]) -> None:
        """Exporters match shapes and names to the signature of ``forward``."""
        forward: Any = partial(NetPredictor.forward, self)
        forward.__signature__ = Signature([p.replace(annotation=p.empty) for p in parameters])
        self.forward = forward  # type: ignore[method-assign]

    @property
    def _contents(self) -> Contents:  # type: ignore[override]
        return pytree.tree_unflatten(self._buffers.values(), self._structure)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile cannot follow a pass that is being recorded. It can compile the export.
        compiling = torch.compiler.is_dynamo_compiling()
        run = torch.compiler.disable(self._fields) if compiling else self._fields
        fields = run(self._inputs(args, kwargs))
        # An exported program must not need our types.
        return fields if torch.compiler.is_exporting() else Prediction._of(fields)

    @torch.no_grad()
    def export(self, *args: Any, **kwargs: Any) -> torch.export.ExportedProgram:
        """For any number of rows like these arguments. It gives the fields as a dict.

        Their second axis is free too, as a text's length is, unless the net fixes it.
        """
        # Torch takes an axis of one for fixed.
        args, kwargs = pytree.tree_map(lambda x: torch.cat([x, x]), (args, kwargs))
        self(*args, **kwargs)
        own = self._model._network.signature.parameters.values()
        first = [p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        names = [*first, *(f"input_{at}" for at in range(len(args)))][: len(args)]
        named, free = copy.copy(self), torch.export.Dim
        named._take(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in (*names, *kwargs))
        shapes = pytree.tree_map(
            lambda x: {0: free.DYNAMIC} | ({1: free.AUTO} if x.ndim > 1 else {}),
            dict(zip(names, args, strict=True)) | kwargs,
        )
        program = torch.export.export(named, args, kwargs, dynamic_shapes=shapes, strict=False)
        # They are the user's rows, and would be saved with it.
        program.example_inputs = pytree.tree_map(torch.ones_like, program.example_inputs)
        return program

    def export_onnx(self, path: PathLike, /, *args: Any, **kwargs: Any) -> None:
        """Write what :meth:`export` gives as ONNX, with the fields' names for its outputs.

        It needs the ``onnx`` extra. An existing file is replaced.
        """
        from onnx_ir.passes.common import NameFixPass

        program = self.export(*args, **kwargs)
        names = program.call_spec.out_spec.context
        converted: Any = torch.onnx.export(program, output_names=names, verbose=False)
        # An inner value may be called "mean" too, and torch leaves both so.
        NameFixPass()(converted.model)
        converted.save(path)
