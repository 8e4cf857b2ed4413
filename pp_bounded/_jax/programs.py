"""Compiled code that outlasts a call, with no guess as to whether a model has changed.

A function is traced anew each time, and every array and number that it read becomes an input.
What is left is the computation alone, and only an equal computation shares its compiled code.
"""

import hashlib
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

_CALLS = {"jit", "closed_call", "scan", "while", "cond", "remat2", "checkpoint"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call"}

_KEPT = 64
_COMPILED: OrderedDict[Hashable, Any] = OrderedDict()
_LOCK = threading.Lock()

# JAX 0.10 still has the older code generator, which compiles in half the time.
_QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}

ONCE = {"xla_backend_optimization_level": 0, **_QUICK}
"""Compiler options for code that runs too briefly to repay their time."""

_OFTEN = {"xla_backend_optimization_level": 1, **_QUICK}

HOTTEST = {**_OFTEN, "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
"""Those for a model's gradients. XLA's library is left only the products, since its sums are up to
three times as slow over a short axis, such as that of a mixture's components."""


class Constant:
    """A value that compiled code may depend on: compared by value if hashable, else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = type(value), value
        except TypeError:
            self._key = type(value), id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_cpu() -> bool:
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def _as_it_is(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


class Program:
    """``function`` as it is now, for inputs like ``examples``."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        # A new object, or JAX would give the trace that it remembers.
        traced, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
        self.shapes, self._outputs, jaxpr = shapes, jax.tree.structure(shapes), traced.jaxpr
        numbers: dict[np.dtype, list[tuple[Var, Any]]] = {}

        def hoisted(atom: Any) -> Any:
            if not isinstance(atom, Literal) or np.ndim(atom.val):
                return atom
            kind: Any = atom.aval
            numbers.setdefault(kind.dtype, []).append((variable := Var(kind), atom.val))
            return variable

        # A power whose exponent the compiler cannot see is many times slower.
        equations = [
            one if one.primitive.name == "pow" else one.replace(invars=[*map(hoisted, one.invars)])
            for one in jaxpr.eqns
        ]
        variables = [variable for pairs in numbers.values() for variable, _ in pairs]
        inputs = [*jaxpr.constvars, *variables, *jaxpr.invars]
        self._jaxpr = jaxpr.replace(constvars=[], invars=inputs, eqns=equations)
        # Copies, since JAX shows a changed array's old values for as long as its own copy lives.
        arrays = [np.array(c) if isinstance(c, np.ndarray) else c for c in traced.consts]
        packed = [np.array([value for _, value in pairs], kind) for kind, pairs in numbers.items()]
        self._constants = arrays, packed
        self._code = "\n".join([str(self._outputs), *_lines(self._jaxpr)])

    def _run(self, constants: Any, *inputs: Any) -> Any:
        arrays, packed = constants
        numbers = (number for vector in packed for number in jax.numpy.unstack(vector))
        flat = jax.core.eval_jaxpr(self._jaxpr, [], *arrays, *numbers, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(self._outputs, flat)

    def compiled(
        self,
        *examples: Any,
        transform: Callable[..., Any] = _as_it_is,
        options: dict[str, Any] = _OFTEN,
    ) -> Callable[..., Any]:
        """``transform(function)``, for inputs like these. A transform is known by its identity."""
        if is_traced((self._constants, examples)):
            return transform(lambda *inputs: self._run(self._constants, *inputs))
        constants = jax.device_put(self._constants)
        leaves = jax.tree.leaves((constants, examples))
        kinds = tuple((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
        form = None if transform is _as_it_is else jax.tree.structure(examples)
        settings = str(options), jax.config.values["jax_threefry_partitionable"]
        key = self._code, tuple(_callables(self._jaxpr)), transform, form, kinds, settings

        def whole(constants: Any, leaves: list[Any]) -> Any:
            inputs = jax.tree.unflatten(jax.tree.structure(examples), leaves)
            return transform(lambda *inputs: self._run(constants, *inputs))(*inputs)

        with _LOCK:
            found = _COMPILED.pop(key, None)
        if found is None:
            lowered = jax.jit(whole).lower(constants, jax.tree.leaves(examples))
            found = lowered.compile(options if on_cpu() else None)
        with _LOCK:
            _COMPILED[key] = found
            while len(_COMPILED) > _KEPT:
                _COMPILED.popitem(last=False)
        return lambda *inputs: found(constants, jax.tree.leaves(inputs))

    def digest(self) -> str:
        """Of the computation and its constants, alike in every process."""
        digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", self._code).encode())
        for constant in jax.tree.leaves(self._constants):
            digest.update(_bytes(constant))
        return digest.hexdigest()

    def operations(self) -> float:
        """About how many numbers one run computes."""
        return _operations(self._jaxpr)


def _bytes(array: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _parameters(equation: Any) -> Iterator[tuple[str, Any]]:
    """JAX's own functions bring rules for their derivatives, which are made anew at each trace."""
    derived = equation.primitive.name == "custom_jvp_call"
    for name, value in equation.params.items():
        for part in value if isinstance(value, tuple) else [value]:
            if not derived or isinstance(part, Jaxpr | ClosedJaxpr):
                yield name, part


def _is_code(value: Any) -> bool:
    return hasattr(value, "call_wrapped") or (callable(value) and not isinstance(value, type))


def _callables(jaxpr: Any) -> Iterator[Constant]:
    """No text shows what they compute, so they are compared themselves."""
    for equation in jaxpr.eqns:
        for _, value in _parameters(equation):
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from _callables(value)
            elif _is_code(value):
                yield Constant(value)


def _lines(closed: Any) -> Iterator[str]:
    """All that a jaxpr computes. Its own text leaves out the constants of inner jaxprs."""
    jaxpr, names = getattr(closed, "jaxpr", closed), dict[Any, int]()

    def named(atom: Any) -> str:
        if isinstance(atom, Literal):
            return f"{atom.aval}:{hashlib.sha256(_bytes(atom.val)).hexdigest()}"
        return str(names.setdefault(atom, len(names)))

    yield from (hashlib.sha256(_bytes(c)).hexdigest() for c in getattr(closed, "consts", ()))
    yield from (f"{named(atom)}:{atom.aval}" for atom in (*jaxpr.constvars, *jaxpr.invars))
    for equation in jaxpr.eqns:
        yield " ".join([equation.primitive.name, *map(named, equation.invars + equation.outvars)])
        for name, value in _parameters(equation):
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from ("{", *_lines(value), "}")
            else:
                yield f"{name}={'' if _is_code(value) else value}"
    yield " ".join(map(named, jaxpr.outvars))


def _operations(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        inner = [v for _, v in _parameters(equation) if isinstance(v, Jaxpr | ClosedJaxpr)]
        size = sum(math.prod(getattr(atom.aval, "shape", ())) for atom in equation.outvars)
        if inner:
            turns = 100 if name == "while" else parameters.get("length", 1)
            total += turns * sum(map(_operations, inner))
        elif name == "dot_general":
            shape, ((axes, _), _) = equation.invars[0].aval.shape, parameters["dimension_numbers"]
            total += size * math.prod(shape[axis] for axis in axes)
        else:
            total += size**1.5 if name in ("cholesky", "lu", "eigh", "qr", "svd") else size
    return total


class Rewriter:
    """Runs a function with some of its operations, at any depth, in another form.

    ``form_of`` gives a jitted function of an equation's operands to take its place, or None.
    """

    def __init__(self, form_of: Callable[[Any], Callable[..., Any] | None]) -> None:
        self._form_of = form_of
        # JAX caches compiled calls by the identity of their jaxpr, so each is rewritten only once.
        self._done: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def __call__(self, function: Callable[[], Any]) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()
        outputs = jax.core.eval_jaxpr(self._rewritten(traced).jaxpr, traced.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def _rewritten(self, value: Any) -> Any:
        """A jaxpr, or a tuple of them, with the operations replaced; else ``value`` itself."""
        if type(value) is tuple:
            items = tuple(map(self._rewritten, value))
            return value if _same(items, value) else items
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if value not in self._done:
            if isinstance(value, Jaxpr):
                equations = [self._equation(equation) for equation in value.eqns]
                new = None if _same(equations, value.eqns) else value.replace(eqns=equations)
            else:
                inner = self._rewritten(value.jaxpr)
                new = None if inner is value.jaxpr else value.replace(jaxpr=inner)
            self._done[value] = new
        return self._done[value] or value

    def _equation(self, equation: Any) -> Any:
        if equation.primitive.name in _CALLS:
            params = {key: self._rewritten(value) for key, value in equation.params.items()}
            unchanged = _same(list(params.values()), list(equation.params.values()))
            return equation if unchanged else equation.replace(params=params)
        if (form := self._form_of(equation)) is None:
            return equation
        (call,) = jax.make_jaxpr(form)(*(variable.aval for variable in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))


def dependents(function: Callable[[Any], dict[str, Any]], inputs: Any) -> list[str]:
    """The entries of the function's result that are computed from its inputs."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    tainted = set(map(id, closed.jaxpr.invars))
    for equation in closed.jaxpr.eqns:
        if tainted.intersection(map(id, equation.invars)):
            tainted.update(map(id, equation.outvars))
    flags = [id(output) in tainted for output in closed.jaxpr.outvars]
    found = jax.tree.unflatten(jax.tree.structure(shapes), flags)
    return [name for name, part in found.items() if any(jax.tree.leaves(part))]
