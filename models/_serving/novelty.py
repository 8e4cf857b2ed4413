"""``fit_novelty``: each layer's axes, what is typical along them, and how rare each score is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.evaluation._draws import chain_modes, draw_weights
from pp_bounded.evaluation._uncertainty import NOVELTY_GROUP
from pp_bounded.models._net.data import Inputs, windows
from pp_bounded.models._net.mode import Arrays, Mode
from pp_bounded.models._net.model import BaseModel

from . import prediction
from .detector import GROUP, Detector, Layers, Watcher, features, groups_of_inputs, placed
from .draws import NetDraws
from .layer_inputs import LayerInput, by_input, real_tokens, shares_of, visit_layers

# A layer keeps this many axes. All the others form one band, of their mean eigenvalue.
_RANK, _BANDS = 64, 4
_SPARE_AXES, _SKETCH_PASSES = 16, 3
_SKETCH_ROWS, _TYPICAL_ROWS, _HELD_OUT_ROWS = 1024, 4096, 4096
_LEAST_ROWS = 20
# Of the mean eigenvalue, added to each.
_DAMPING = 3e-3
_CACHED_VALUES = 2**18
_MOST_GROUPS, _LEAST_IN_GROUP = 32, 10
# A group's covariance is shrunk to that of all, as if by so many rows, and then to its diagonal.
_PRIOR_ROWS, _RIDGE = 30, 3e-3
_KNOTS, _TAIL_ROWS = 16, 20


@dataclass(frozen=True)
class _Rows:
    """Some of the inputs, which may still be in a data set."""

    inputs: Any
    indices: Any

    @property
    def rows(self) -> int:
        return len(self.indices)

    def take(self, rows: slice) -> Inputs:
        return self.inputs.take(self.indices[rows])


def fit_novelty(
    model: BaseModel[Any], given: Any, x: Any, held_out: Any, batch_size: int, progress_bar: bool
) -> InferenceData:
    batch_size, draws = whole("batch_size", batch_size), NetDraws.of(model, given)
    sketched, typical, ordinary = _split(model, x, held_out)
    frozen, nets = _nets_of(draws)
    rows = len(nets) * (_SKETCH_PASSES * sketched.rows + typical.rows) + ordinary.rows
    with tqdm(total=rows, desc="fit_novelty", unit_scale=True, disable=not progress_bar) as bar:
        fit = _Fit(model, frozen, batch_size, bar)
        layers, widths = fit.find_layers(nets[0], sketched.take(slice(8)))
        group_of_class, group = fit.groups(nets[0], typical)
        watchers = []
        for net in nets:
            watcher = Watcher(net, *fit.sketch(layers, widths, net, sketched), {})
            gaussians = _gaussians(fit.features(layers, watcher, typical), group)
            watchers.append(watcher._replace(gaussians=placed(model, gaussians)))
        tables = {"group": group_of_class}
        detector = Detector(layers, tuple(watchers), placed(model, tables))
        tables |= _calibration(fit.log_scores(detector, draws, ordinary))
    on_host = tuple(Watcher(*map(model._library.on_host, watcher)) for watcher in watchers)
    groups = {name: one for name, one in draws.groups.items() if name != NOVELTY_GROUP}
    return assemble(groups | {GROUP: Detector(layers, on_host, tables).dataset()})


def _split(model: BaseModel[Any], x: Any, held_out: Any) -> tuple[_Rows, _Rows, _Rows]:
    """Rows for the axes, for the Gaussians and for the calibration.

    No row serves twice, because it would look more ordinary than a new one. The held-out rows set
    only a few quantiles, so a threshold that is set on them too keeps its rate of false alarms.
    """
    generator, training = np.random.default_rng(0), prediction.inputs_to_predict(model, x)
    order = generator.permutation(training.rows)
    if held_out is None:
        others, (spare, order) = training, np.split(order, [min(len(order) // 3, _HELD_OUT_ROWS)])
    else:
        others = model._read(held_out, None).inputs
        counts = [len(inputs.take(slice(1)).arrays) for inputs in (training, others)]
        if counts[0] != counts[1]:
            raise ValueError(
                f"held_out has {counts[1]} arrays, but x has {counts[0]}. Give the inputs alone, "
                "in the same form: novelty needs no targets."
            )
        spare = generator.permutation(others.rows)[:_HELD_OUT_ROWS]
    first, rest = np.split(order, [min(len(order) // 2, _SKETCH_ROWS)])
    if min(len(first), len(spare)) < _LEAST_ROWS:
        raise ValueError(
            f"Novelty needs at least {2 * _LEAST_ROWS} rows in x and {_LEAST_ROWS} in held_out, or "
            f"{3 * _LEAST_ROWS} in x alone, to learn what is ordinary. Give more."
        )
    array = model._library.array
    return (
        _Rows(training, array(first)),
        _Rows(training, array(rest[:_TYPICAL_ROWS])),
        _Rows(others, array(spare)),
    )


def _nets_of(draws: NetDraws) -> tuple[Arrays, list[Arrays]]:
    """The frozen arrays of the first draw; and the last draw of each mode, with any of its own."""
    model, last = draws.model, draws.shape[1] - 1
    own = []
    for name, array in draws.groups.get("frozen", xr.Dataset()).items():
        chains = array.transpose("chain", ...).values if "chain" in array.dims else np.empty(0)
        if "draw" in array.dims or any(not np.array_equal(chains[0], one) for one in chains[1:]):
            own.append(str(name))
    nets = []
    for chain in np.unique(chain_modes(draws.posterior), return_index=True)[1]:
        weights = {name: block[0] for name, block in draws.weights_at([(chain, last)]).items()}
        theirs = draws.frozen_at((chain, last))
        nets.append(model._like_own(weights | {name: theirs[name] for name in own}))
    return prediction.first_frozen(draws), nets


@dataclass(frozen=True)
class _Fit:
    """The passes over the data."""

    model: BaseModel[Any]
    frozen: Arrays
    batch_size: int
    bar: Any

    def batches(self, rows: _Rows, size: int | None = None) -> Iterator[tuple[Inputs, int]]:
        """Each batch, and how many of its last rows are new."""
        overlap = self.model._library.fixed_shapes
        for part, new in windows(rows.rows, size or self.batch_size, overlap=overlap):
            yield rows.take(part), new
            self.bar.update(new)

    def checked(self, values: Any) -> np.ndarray:
        values = self.model._library.numpy(values).astype(float)
        if not np.isfinite(values).all():
            raise FloatingPointError(
                "A layer of the net gets NaN or infinite inputs. Drop a chain that blew up, and "
                "scale x as in training."
            )
        return values

    def find_layers(self, net: Arrays, batch: Inputs) -> tuple[Layers, list[int]]:
        """Those whose vectors follow their inputs when the batch is rotated, and their widths."""
        library, count = self.model._library, batch.rows
        rotated = batch.take(library.array(np.roll(np.arange(count), 1)))
        run = self.model._jit(_lengths)
        before, after = (run(net, self.frozen, inputs) for inputs in (batch, rotated))
        found, values = {}, 0
        for key in sorted(before.keys() & after.keys()):
            first = _has_batch_first(self.checked(before[key]), self.checked(after[key]), count)
            if first is not None:
                found[key[1]], values = (first, key[2]), values + len(before[key]) * key[2]
        if not found:
            raise ValueError(
                "Novelty watches dense, convolutional and attention layers, but this net "
                "multiplies no input by a matrix of weights. Score inputs by evaluation.entropy "
                "or evaluation.variance."
            )
        layouts, widths = zip(*found.values(), strict=True)
        # Each part reads all the weights again, so it should be at least as large as they are.
        room = max(_CACHED_VALUES, sum(math.prod(a.shape) for a in (self.frozen | net).values()))
        return Layers(tuple(found), layouts, math.ceil(room * count / values)), list(widths)

    def groups(self, net: Arrays, rows: _Rows) -> tuple[np.ndarray, np.ndarray]:
        """Each class's group, and each row's. The rare classes share group 0."""
        probs = prediction.layout_of(self.model, rows).get("probs")
        if probs is None or probs.ndim != 2:
            return np.zeros(1, np.int32), np.zeros(rows.rows, np.int32)
        mode = Mode(net, self.frozen | {name: net[name] for name in net if name in self.frozen})
        probs = prediction.predict_mode(self.model, mode, rows, self.batch_size)["probs"]
        counts = np.bincount(probs.argmax(1), minlength=probs.shape[1])
        common = np.argsort(-counts, kind="stable")[:_MOST_GROUPS]
        common = np.sort(common[counts[common] >= _LEAST_IN_GROUP])
        group_of_class = np.zeros(len(counts), np.int32)
        group_of_class[common] = np.arange(1, len(common) + 1)
        return group_of_class, groups_of_inputs(np, group_of_class, probs)

    def sketch(
        self, layers: Layers, widths: list[int], net: Arrays, rows: _Rows
    ) -> tuple[Arrays, Arrays]:
        """A watcher's ``axes`` and ``bands``, by subspace iteration (Halko et al., 2011).

        The second moment C is only ever multiplied by a few vectors, and never stored.
        """
        generator, multiply = np.random.default_rng(0), self.model._jit(_times_moments)
        images = [generator.normal(size=(n, min(n, _RANK + _SPARE_AXES))) for n in widths]
        for _ in range(_SKETCH_PASSES):
            bases = [np.linalg.qr(image)[0] for image in images]
            given = list(placed(self.model, dict(enumerate(bases))).values())  # type: ignore[arg-type]
            totals, count = [0] * len(bases), 0
            for batch, _ in self.batches(rows):
                found = multiply(layers, net, self.frozen, batch, given)
                totals, count = (
                    [a + b for a, b in zip(totals, found, strict=True)],
                    count + batch.rows,
                )
            means = [self.checked(total) / count for total in totals]
            images = [mean[:, :-1] for mean in means]
        axes, bands = {}, {}
        for number, (basis, mean) in enumerate(zip(bases, means, strict=True)):
            values, turn = np.linalg.eigh(basis.T @ mean[:, :-1])
            axes[str(number)] = (basis @ turn)[:, ::-1][:, :_RANK].copy()
            bands[str(number)] = _bands(np.maximum(values[::-1][:_RANK], 0), mean[:, -1])
        return placed(self.model, axes), placed(self.model, bands)

    def features(self, layers: Layers, watcher: Watcher, rows: _Rows) -> np.ndarray:
        describe = self.model._jit(features)
        parts = (
            self.checked(describe(layers, watcher, self.frozen, batch))[-new:]
            for batch, new in self.batches(rows)
        )
        return np.concatenate(list(parts))

    def log_scores(self, detector: Detector, draws: NetDraws, rows: _Rows) -> np.ndarray:
        """A batch at a time, so that the draws' predictions need no more memory than in serving."""
        parts, shares = [], draw_weights(draws.posterior)
        for batch, new in self.batches(rows):
            results = prediction.each_draw(draws, batch, self.batch_size, progress_bar=False)
            mixed = prediction.mixed_at(self.model, shares, results, slice(None))
            parts.append(
                self.checked(detector.log_scores(self.model, self.frozen, batch, *mixed))[-new:]
            )
        return np.concatenate(parts)


def _lengths(model: BaseModel[Any], net: Arrays, frozen: Arrays, inputs: Inputs) -> Any:
    """(place in the order, site, width) → the length of each vector that a layer meets."""
    xp = model._library.xp

    def lengths(site: str, given: LayerInput) -> tuple[int, Any]:
        vectors = given.vectors()
        return vectors.shape[1], xp.linalg.vector_norm(vectors, axis=1, keepdims=True)

    found = visit_layers(model._network, model._arrays(net, frozen | net), inputs, lengths)
    return {(n, site, width): one for n, (site, (width, one)) in enumerate(found.items())}


def _has_batch_first(before: np.ndarray, after: np.ndarray, rows: int) -> bool | None:
    """From a layer's values before and after a rotation. None if neither order explains them."""
    if before.shape == after.shape and len(before) and not len(before) % rows:
        for first in (True, False):
            expected = np.roll(by_input(before, rows, first), 1, axis=0)
            if abs(by_input(after, rows, first) - expected).max() <= 0.01 * before.max():
                return first
    return None


def _times_moments(
    model: BaseModel[Any], layers: Layers, net: Arrays, frozen: Arrays, inputs: Inputs, bases: Any
) -> list[Any]:
    """For each layer, Σ aaᵀ times its basis, with the diagonal of Σ aaᵀ as one more column."""
    xp, tokens = model._library.xp, real_tokens(model, inputs)

    def multiply(number: int, given: LayerInput) -> Any:
        basis, vectors = bases[number], given.vectors()
        vectors = by_input(xp.astype(vectors, basis.dtype), inputs.rows, layers.batch_first[number])
        vectors = vectors * xp.sqrt(shares_of(tokens, vectors))[..., None]
        vectors = xp.reshape(vectors, (-1, len(basis)))
        diagonal = xp.sum(vectors * vectors, axis=0)
        return xp.concat([vectors.T @ (vectors @ basis), diagonal[:, None]], axis=1)

    return layers.visit(model, model._arrays(net, frozen | net), inputs, multiply)


def _bands(values: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """From C's leading eigenvalues. The spectrum falls fast, so the bands widen geometrically."""
    rank, others = len(values), len(diagonal) - len(values)
    damping, count = _DAMPING * diagonal.mean() or 1.0, _BANDS - bool(others)
    ends = np.round(rank ** (np.arange(1, count + 1) / count))
    bands = np.zeros((rank + 1, _BANDS))
    bands[np.arange(rank), np.searchsorted(ends, np.arange(rank), "right")] = 1 / (values + damping)
    if others:
        # What is left of a vector's squared length, once its squares along the axes are taken off.
        bands[:, -1] = 1 / (max(diagonal.sum() - values.sum(), 0) / others + damping)
        bands[:-1, -1] *= -1
    return bands


def _gaussians(found: np.ndarray, group: np.ndarray) -> Arrays:
    """A watcher's, from features laid out (row, layer, feature). Group 0 is fitted to all rows."""
    shape, flat = found.shape[1:], found.reshape(len(found), -1)
    members = [flat, *(flat[group == number] for number in range(1, group.max() + 1))]
    means = np.array([rows.mean(axis=0) for rows in members])
    offsets = flat - means[group]
    pooled, prior = offsets.T @ offsets / len(flat), max(_PRIOR_ROWS, flat.shape[1])
    # With few rows for each feature, the small eigenvalues are mostly chance.
    ridge = max(_RIDGE, (flat.shape[1] / len(flat)) ** 2) * np.diag(pooled) + 1e-6
    covariances = np.array(
        [
            ((rows - mean).T @ (rows - mean) + prior * pooled) / (len(rows) + prior)
            + np.diag(ridge)
            for rows, mean in zip(members, means, strict=True)
        ]
    )
    blocks = np.einsum("glilj->glij", covariances.reshape(-1, *shape, *shape))
    joint, each = (np.linalg.inv(np.linalg.cholesky(c)).mT for c in (covariances, blocks))
    return {"mean": means.reshape(-1, *shape), "joint": joint, "each": each}


def _calibration(scores: np.ndarray) -> Arrays:
    """The knots of each score's −log p, from those of ordinary inputs, (input, score).

    The last two continue it beyond what was seen, as a Pareto tail with Hill's index.
    """
    tail = min(_TAIL_ROWS, len(scores) // 2)
    levels = np.log(len(scores) / tail) * np.linspace(0, 1, _KNOTS) ** 2
    knots = np.quantile(scores, 1 - np.exp(-levels), axis=0)
    excess = np.sort(scores, axis=0)[-tail:].mean(axis=0) - knots[-1]
    knots = np.vstack([knots, knots[-1] + np.maximum(excess, 0.01)])
    # Equal scores, as a single net's variances are, must not be told apart by their rounding.
    gaps = 1e-3 * np.arange(len(knots))[:, None]
    knots = np.maximum.accumulate(knots - gaps, axis=0) + gaps
    return {"knots": knots, "surprise": np.append(levels, levels[-1] + 1)}
