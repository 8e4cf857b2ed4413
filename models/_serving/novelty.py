"""``fit_novelty``: each layer's axes, what is typical along them, and how rare each score is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from pp_bounded._arguments import whole
from pp_bounded._io.inference_data import InferenceData, assemble
from pp_bounded.evaluation._draws import chain_modes
from pp_bounded.evaluation._uncertainty import NOVELTY_GROUP
from pp_bounded.models._net.data import Inputs, Part, windows
from pp_bounded.models._net.mode import Arrays, Mode, belongs, checked_layers
from pp_bounded.models._net.model import BaseModel

from .detector import GROUP, Detector, Layers, Watcher, powers_of, without_trend
from .draws import NetDraws
from .layer_inputs import LayerInput, by_input, counted, real_tokens
from .prediction import BATCH_SIZE, inputs_to_predict, streamed
from .predictor import shared_frozen

# A layer keeps this many axes. All the others form one band, of their mean eigenvalue.
_RANK, _BANDS = 64, 4
_SPARE_AXES, _SKETCH_PASSES = 16, 3
_SKETCH_ROWS, _TYPICAL_ROWS, _HELD_OUT_ROWS = 1024, 4096, 4096
_LEAST_ROWS = 20
# These shares of the mean eigenvalue are added to each: of C, and of the directions' covariance.
_DAMPING, _SHRINKAGE = 3e-3, 0.1
_MOST_GROUPS, _LEAST_IN_GROUP = 32, 10
# The mean of fewer rows would be little more than a copy of them.
_LEAST_IN_MEAN = 5
# A group's covariance is shrunk to that of all, as if by so many rows, and then to its diagonal.
_PRIOR_ROWS, _RIDGE = 30, 3e-3
_KNOTS, _TAIL_ROWS, _ROWS_PER_POWER = 16, 20, 50
# Of the entropy, the leverages and the directions. Whatever the others say, the joint p-value is
# at most each one's over its share.
_SHARES = 1 / 6, 2 / 3, 1 / 6


def fit_novelty(
    model: BaseModel[Any],
    draws: InferenceData | Mode | Sequence[Any],
    x: Any,
    *,
    held_out: Any = None,
    layers: str | Sequence[str] | None = None,
    batch_size: int = BATCH_SIZE,
    progress_bar: bool = True,
) -> InferenceData:
    """Learn what each layer of the net ordinarily meets, so as to notice strange inputs.

    It needs no targets and no strange examples. :func:`predict` and :func:`as_predictor` then also
    score each input's novelty, and :func:`save` keeps what they need.

    Args:
        model: From :func:`as_model`, in either back end.
        draws: As for :func:`predict`. The last draw of each mode is watched, or of the last mode
            if they share frozen layers.
        x: The training inputs, in any form that :func:`predict` takes. About 5,000 rows are used.
        held_out: Ordinary inputs that the net was not trained on, which set the score's scale.
            Without them, a part of ``x`` does. New inputs then score somewhat higher than the
            scale says, since a net is surer of its training data.
        layers: The layers to watch, sampled or not; by default all. Fewer cost less.
        batch_size: How many inputs pass through the net at once.
        progress_bar: Whether to show one.

    Returns:
        New inference data: the given groups, and ``novelty_detector``.

    Example:
        >>> import jax
        >>> from pp_bounded import evaluation as ev
        >>> from pp_bounded.models import MLP, as_model, predict
        >>> model = as_model(MLP([4, 8, 3], key=jax.random.key(0)))
        >>> x = np.random.default_rng(0).normal(size=(300, 4))
        >>> idata = fit_novelty(model, model.mode, x[:200], held_out=x[200:], progress_bar=False)
        >>> predictions = predict(model, idata, np.array([x[0], 50 * x[0]]), progress_bar=False)
        >>> (ev.novelty(predictions) > 5).values.tolist()
        [False, True]
    """
    batch_size, given = whole("batch_size", batch_size), NetDraws.of(model, draws)
    chosen = None if layers is None else [*checked_layers(layers, model._network.aliases, "layers")]
    training, order, ordinary = _split(model, x, held_out)
    count = min(len(order) // 2, _SKETCH_ROWS)
    spans = slice(count), slice(count, 2 * count), slice(-_TYPICAL_ROWS, None)
    sketched, fresh, typical = (Part(training, model._library.array(order[s])) for s in spans)
    nets = [model._like_own(net) for net in _watched_draws(given)]
    rows = len(nets) * ((_SKETCH_PASSES + 1) * count + typical.rows) + ordinary.rows
    with tqdm(total=rows, desc="fit_novelty", unit_scale=True, disable=not progress_bar) as bar:
        fit = _Fit(model, shared_frozen(given), batch_size, bar)
        watched, widths = fit.find_layers(nets[0], sketched.take(slice(8)), chosen)
        watchers, classes = list[Watcher](), np.empty(0)
        for net in nets:
            watcher = Watcher({}, *fit.sketch(watched, widths, net, sketched, fresh), {})
            probs, leverages, directions = fit.features(watched, watcher, net, typical)
            if not watchers:
                classes = np.arange(probs.shape[1]) == probs.argmax(1)[:, None]
            gaussians = _gaussians(leverages, classes) | _centres(directions, classes)
            own = {name: model._library.numpy(values[0]) for name, values in net.items()}
            watchers.append(watcher._replace(net=own, gaussians=model._reals(gaussians)))
        tables = {"group": _groups(classes)}
        detector, parts = Detector(watched, tuple(watchers), model._reals(tables)), []
        # A batch at a time, so that the draws' predictions need no more memory than in serving.
        for batch, new in fit.batches(ordinary):
            parts.append([s[-new:] for s in streamed(given, detector, batch, batch_size, False)[1]])
    tables |= _calibration(*(np.concatenate(c, dtype=float) for c in zip(*parts, strict=True)))
    on_host = tuple(Watcher(*map(model._library.on_host, watcher)) for watcher in watchers)
    groups = {name: one for name, one in given.groups.items() if name != NOVELTY_GROUP}
    return assemble(groups | {GROUP: Detector(watched, on_host, tables).dataset()})


def _split(model: BaseModel[Any], x: Any, held_out: Any) -> tuple[Any, np.ndarray, Part]:
    """The training inputs, an order of those to learn from, and other rows for the calibration.

    The held-out rows set only a few numbers, so a threshold that is set on them too keeps its rate
    of false alarms.
    """
    generator, training = np.random.default_rng(0), inputs_to_predict(model, x)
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
    if min(len(order) // 2, len(spare)) < _LEAST_ROWS:
        raise ValueError(
            f"Novelty needs at least {2 * _LEAST_ROWS} rows in x and {_LEAST_ROWS} in held_out, or "
            f"{3 * _LEAST_ROWS} in x alone, to learn what is ordinary. Give more."
        )
    return training, order, Part(others, model._library.array(spare))


def _watched_draws(draws: NetDraws) -> list[Arrays]:
    """Each is a stack of one draw, with any frozen arrays of its own."""
    model, last = draws.model, draws.shape[1] - 1
    chains = sorted({mode: at for at, mode in enumerate(chain_modes(draws.posterior))}.values())
    # A second watcher would run the shared layers again.
    if model._has_frozen_layers and model._network.sites.keys().isdisjoint(draws.differing):
        chains = chains[-1:]
    return [draws.weights_at([(chain, last)], list(draws.differing)) for chain in chains]


@dataclass(frozen=True)
class _Fit:
    """The passes over the data."""

    model: BaseModel[Any]
    frozen: Arrays
    batch_size: int
    bar: Any

    def batches(self, rows: Part) -> Iterator[tuple[Inputs, int]]:
        """Each batch, and how many of its last rows are new."""
        overlap = self.model._library.fixed_shapes
        for part, new in windows(rows.rows, self.batch_size, overlap=overlap):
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

    def find_layers(self, net: Arrays, batch: Inputs, chosen: Any) -> tuple[Layers, list[int]]:
        """Those whose vectors follow their inputs when the batch is rotated, and their widths."""
        rotated = batch.take(self.model._library.array(np.roll(np.arange(batch.rows), 1)))
        run, found = self.model._jit(_lengths), {}
        before, after = (run(net, self.frozen, inputs) for inputs in (batch, rotated))
        for key in sorted(before.keys() & after.keys()):
            (_, site, width), lengths = key, (self.checked(one[key]) for one in (before, after))
            named = chosen is None or any(belongs(site.partition("[")[0], n) for n in chosen)
            if named and (first := _has_batch_first(batch.rows, *lengths)) is not None:
                found[site] = first, width
        if not found:
            where = "this net" if chosen is None else f"in layers={chosen} the net"
            raise ValueError(
                f"Novelty watches dense, convolutional and attention layers, but {where} "
                "multiplies no input by a matrix of weights. Score inputs by evaluation.entropy "
                "or evaluation.variance."
            )
        layouts, widths = zip(*found.values(), strict=True)
        return Layers(tuple(found), layouts), list(widths)

    def times_moments(self, layers: Layers, net: Arrays, rows: Part, bases: Any) -> list[Any]:
        """For each layer, C times its basis, with the diagonal of C as one more column."""
        multiply = self.model._jit(_times_moments)
        given = self.model._reals({str(number): basis for number, basis in enumerate(bases)})
        totals, count = [0] * len(bases), 0
        for batch, _ in self.batches(rows):
            found = multiply(layers, net, self.frozen, batch, given)
            totals, count = [a + b for a, b in zip(totals, found, strict=True)], count + batch.rows
        return [self.checked(total) / count for total in totals]

    def sketch(
        self, layers: Layers, widths: list[int], net: Arrays, rows: Part, fresh: Part
    ) -> tuple[Arrays, Arrays]:
        """A watcher's ``axes`` and ``bands``, by subspace iteration (Halko et al., 2011).

        The second moment C is only ever multiplied by a few vectors, and never stored. An axis is
        kept if ``fresh`` rows spread about as far along it. Any other describes the very rows that
        made it, and would give them away.
        """
        generator = np.random.default_rng(0)
        means = [generator.normal(size=(n, min(n, _RANK + _SPARE_AXES) + 1)) for n in widths]
        for _ in range(_SKETCH_PASSES):
            bases = [np.linalg.qr(mean[:, :-1])[0] for mean in means]
            means = self.times_moments(layers, net, rows, bases)
        axes, bands, others = {}, {}, self.times_moments(layers, net, fresh, bases)
        for number, (basis, mean, other) in enumerate(zip(bases, means, others, strict=True)):
            values, turn = np.linalg.eigh(basis.T @ mean[:, :-1])
            values, turn = values[::-1][:_RANK], turn[:, ::-1][:, :_RANK]
            again = np.sum(turn * (basis.T @ other[:, :-1] @ turn), axis=0)
            kept = (values < 2 * again) & (again < 2 * values)
            axes[str(number)] = basis @ turn * kept
            bands[str(number)] = _bands(values, kept, mean[:, -1])
        return self.model._reals(axes), self.model._reals(bands)

    def features(self, layers: Layers, watcher: Watcher, net: Arrays, rows: Part) -> list[Any]:
        """Each row's class probabilities, leverages and directions."""
        describe, parts = self.model._jit(_features), []
        for batch, new in self.batches(rows):
            found = describe(watcher, layers, net, self.frozen, batch)
            parts.append([self.checked(values)[-new:] for values in found])
        return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _features(model: BaseModel[Any], watcher: Watcher, *arguments: Any) -> list[Any]:
    outputs, leverages, directions = watcher.features(model, *arguments)
    probs = outputs.get("probs")
    # Unless the net gives each input one class, all count as one.
    one = probs[0] if probs is not None and probs.ndim == 3 else leverages[:, 0, :1]
    return [one, leverages, directions]


def _lengths(model: BaseModel[Any], net: Arrays, frozen: Arrays, inputs: Inputs) -> Any:
    """(place in the order, site, width) → the length of each vector that a layer meets."""

    def lengths(site: str, given: LayerInput) -> tuple[int, Any]:
        return given.vectors().shape[1], given.squared_lengths() ** 0.5

    found = model._summaries(net, frozen, inputs, lengths)[1]
    return {(n, site, width): one for n, (site, (width, one)) in enumerate(found.items())}


def _has_batch_first(rows: int, *lengths: np.ndarray) -> bool | None:
    """From a layer's values before and after a rotation. None if neither order explains them."""
    before, after = lengths
    if before.shape == after.shape and len(before) and not len(before) % rows:
        for first in (True, False):
            expected = np.roll(by_input(before, rows, first), 1, axis=0)
            if abs(by_input(after, rows, first) - expected).max() <= 0.01 * before.max():
                return first
    return None


def _times_moments(
    model: BaseModel[Any], layers: Layers, net: Arrays, frozen: Arrays, inputs: Inputs, bases: Any
) -> list[Any]:
    """The sums over a batch for ``_Fit.times_moments``, in which each input counts once."""
    xp, tokens = model._library.xp, real_tokens(model, inputs, bases["0"])

    def multiply(number: int, given: LayerInput) -> Any:
        basis, layout = bases[str(number)], (inputs.rows, layers.batch_first[number])
        vectors, count = counted(tokens, by_input(xp.astype(given.vectors(), basis.dtype), *layout))
        vectors = (vectors.reshape(inputs.rows, -1) / count**0.5).reshape(-1, len(basis))
        diagonal = (vectors * vectors).sum(0)
        return xp.concat([vectors.T @ (vectors @ basis), diagonal[:, None]], axis=1)

    return layers.visit(model, net, frozen, inputs, multiply)[1]


def _bands(values: np.ndarray, kept: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """From C's leading eigenvalues. The spectrum falls fast, so the bands widen geometrically."""
    rank, others = len(values), len(diagonal) - kept.sum()
    damping, count = _DAMPING * diagonal.mean() or 1.0, _BANDS - (len(diagonal) > rank)
    band = np.searchsorted(
        np.round(rank ** (np.arange(1, count + 1) / count)), range(rank), "right"
    )
    bands = np.zeros((rank + 1, _BANDS))
    bands[np.arange(rank), band] = kept / (np.maximum(values, 0) + damping)
    if others:
        # What is left of a vector's squared length, once its squares along the axes are taken off.
        rest = 1 / (max(diagonal.sum() - values[kept].sum(), 0) / others + damping)
        bands[:, -1] += rest * np.append(-1.0 * kept, 1)
    return bands


def _groups(classes: np.ndarray) -> np.ndarray:
    """Each class's group, from the rows' one-hot classes. The rare classes share group 0."""
    counts = classes.sum(axis=0)
    common = np.argsort(-counts, kind="stable")[: _MOST_GROUPS if len(counts) > 1 else 0]
    common = np.sort(common[counts[common] >= _LEAST_IN_GROUP])
    group_of_class = np.zeros(len(counts), np.int32)
    group_of_class[common] = np.arange(1, len(common) + 1)
    return group_of_class


def _by_class(values: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's mean, which for a rare class is that of all rows, and each row's offset."""
    counts = classes.sum(axis=0)
    shares = np.where(counts < _LEAST_IN_MEAN, 1 / len(classes), classes / counts.clip(1))
    means = np.tensordot(shares, values, (0, 0))
    return means, values - means[classes.argmax(1)]


def _gaussians(leverages: np.ndarray, classes: np.ndarray) -> Arrays:
    """Of leverages laid out (row, layer, feature)."""
    (means, offsets), groups = _by_class(leverages, classes), _groups(classes)
    offsets, shape = offsets.reshape(len(offsets), -1), leverages.shape[1:]
    pooled, prior = offsets.T @ offsets / len(offsets), max(_PRIOR_ROWS, offsets.shape[1])
    # With few rows for each feature, the small eigenvalues are mostly chance.
    ridge = np.diag(max(_RIDGE, (len(pooled) / len(offsets)) ** 2) * np.diag(pooled) + 1e-6)
    members = (offsets[groups[classes.argmax(1)] == number] for number in range(groups.max() + 1))
    covariances = np.array([(a.T @ a + prior * pooled) / (len(a) + prior) + ridge for a in members])
    blocks = np.einsum("glilj->glij", covariances.reshape(-1, *shape, *shape))
    return {"mean": means, "joint": _whitening(covariances), "each": _whitening(blocks)}


def _centres(directions: np.ndarray, classes: np.ndarray) -> Arrays:
    """Of directions laid out (row, layer, axis)."""
    direction, (centres, offsets) = directions.mean(axis=0), _by_class(directions, classes)
    covariances = offsets.transpose(1, 2, 0) @ offsets.swapaxes(0, 1) / len(offsets)
    variances = np.einsum("lii->li", covariances)
    ridge = _SHRINKAGE * variances.sum(axis=1) / np.count_nonzero(variances, axis=1).clip(1) + 1e-6
    spread = _whitening(covariances + ridge[:, None, None] * np.eye(directions.shape[2]))
    white = np.einsum("cli,lij->clj", centres - direction, spread).reshape(len(centres), -1)
    return {"direction": direction, "spread": spread, "centres": white}


def _whitening(covariances: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(covariances)).mT


def _calibration(scores: np.ndarray, lengths: np.ndarray) -> Arrays:
    """A detector's tables, from ordinary inputs' scores, (input, score), and lengths.

    The last two knots continue −log p beyond what was seen, as a Pareto tail with Hill's index.
    """
    tables = {"lengths": np.array([lengths.min(), lengths.max()]), "log_shares": np.log(_SHARES)}
    count = min(len(np.unique(lengths)), len(scores) // _ROWS_PER_POWER + 1)
    powers = powers_of(np, tables, lengths) * (np.arange(3) < count)
    mean = np.linalg.lstsq(powers, scores)[0]
    # With a floor, or the few residuals that are nearly zero would decide the fit.
    sizes = abs(residuals := scores - powers @ mean) + 0.3 * residuals.std(axis=0) + 1e-3
    log_sd = np.linalg.lstsq(powers, np.log(sizes))[0]
    # Only how it changes with the length: the scores keep their own unit.
    tables["trend"] = np.stack([mean, log_sd * (np.arange(3) > 0)[:, None]])
    scores, tail = without_trend(np, tables, scores, lengths), min(_TAIL_ROWS, len(scores) // 2)
    levels = np.log(len(scores) / tail) * np.linspace(0, 1, _KNOTS) ** 2
    knots = np.quantile(scores, 1 - np.exp(-levels), axis=0)
    excess = np.sort(scores, axis=0)[-tail:].mean(axis=0) - knots[-1]
    knots = np.vstack([knots, knots[-1] + np.maximum(excess, 0.01)])
    # Equal scores, as a single net's variances are, must not be told apart by their rounding.
    gaps = 1e-3 * np.arange(len(knots))[:, None]
    knots = np.maximum.accumulate(knots - gaps, axis=0) + gaps
    return tables | {"knots": knots, "surprise": np.append(levels, levels[-1] + 1)}
