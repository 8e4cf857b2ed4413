"""All that is known of earlier formats. A file is brought up to date as it is opened.

Saved results, checkpoints and table runs share one format number. The file itself is not changed.
"""

import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

FORMAT = 3
"""Raise it when an earlier release would misread a file, and add the steps from the last one."""


class Opened(NamedTuple):
    """A file's place, its groups by path, and its header. A step changes the last two in place.

    The arrays are still in the file, so a step reads only those that it must.
    """

    path: Path
    groups: dict[str, xr.Dataset]
    header: dict[str, Any]


Step = Callable[[Opened], None]
_STEPS: list[tuple[int, tuple[str, ...], Step]] = []


def migrate(file: Opened, number: int) -> None:
    """From the format of that number to the present one."""
    for reads, kinds, step in sorted(_STEPS, key=lambda entry: entry[0]):
        if number <= reads and file.header.get("kind") in kinds:
            step(file)


def _from_format(number: int, *kinds: str) -> Callable[[Step], Step]:
    """Register a step from that format to the next, for files of these kinds."""

    def register(step: Step) -> Step:
        _STEPS.append((number, kinds, step))
        return step

    return register


def not_dates(node: Any, number: int) -> Iterator[str]:
    """The variables of an open netCDF group whose units would be mistaken for those of dates.

    Format 1 wrote a user's "days since …" as it was. Real dates have a calendar too.
    """
    if number == 1:
        for name, variable in node.variables.items():
            if "since" in str(variable.attrs.get("units")) and "calendar" not in variable.attrs:
                yield name
        for group in node.groups.values():
            yield from not_dates(group, number)


# Saved nets.


@_from_format(1, "inference data", "credal set")
def _outputs_were_logits(file: Opened) -> None:
    """Every output was taken for logits, with the classes last, and no padding row was held."""
    file.header["reading"] = {"activation": "none", "class_axis": -1}


@_from_format(2, "inference data", "credal set")
def _novelty_had_no_directions_or_lengths(file: Opened) -> None:
    """Directions get no share, and lengths no trend. Each class gets the mean of its group."""
    for path, group in file.groups.items():
        if path.rpartition("/")[2] == "novelty_detector":
            modes, _, layers, _ = group["gaussians.mean"].shape
            rank = max(array.shape[2] for n, array in group.items() if str(n).startswith("axes."))
            knots = group["tables.knots"].values
            added = {
                "tables.knots": np.insert(knots, 2, np.arange(len(knots)), axis=1),
                "tables.log_shares": np.array([np.log(1 / 3), np.log(2 / 3), -1e4]),
                "tables.lengths": np.zeros(2),
                "tables.trend": np.zeros((2, 3, layers + 3)),
                "gaussians.mean": group["gaussians.mean"].values[:, group["tables.group"].values],
                "gaussians.direction": np.zeros((modes, layers, rank), "f4"),
                "gaussians.spread": np.zeros((modes, layers, rank, rank), "f4"),
                "gaussians.centres": np.zeros((modes, 1, layers * rank), "f4"),
            }
            del group["tables.knots"], group["gaussians.mean"]
            for name, array in added.items():
                group[name] = [f"{name}_dim_{axis}" for axis in range(array.ndim)], array


# Checkpoints of sample and sample_mixture.


@_from_format(2, "checkpoint")
def _the_warm_up_had_a_default_length(file: Opened) -> None:
    settings = file.header.get("settings", {})
    if settings.get("function") in ("sample", "sample_mixture"):
        del settings["num_warmup"]


def earlier_chains(
    folder: Path, read: Callable[[str], Any]
) -> Iterator[tuple[int, dict[str, np.ndarray], dict[str, np.ndarray]]]:
    """Each chain that formats 1 and 2 stored here: its number in its mode, draws and statistics.

    ``read`` opens a file of the checkpoint by its relative path.
    """
    for path in sorted(folder.glob("mode-*/draws.nc")):
        groups = read(str(path.relative_to(folder))).groups
        stats = groups["sample_stats"].rename(acceptance_rate="accept_prob")
        stats["potential_energy"] = -stats["lp"]
        for chain in range(stats.sizes["chain"]):
            parts = groups["posterior"], stats
            yield chain, *({n: x.values[chain] for n, x in part.items()} for part in parts)  # type: ignore[misc]
    for path in sorted(folder.glob("**/chain-*.nc")):
        mark = read(str(path.relative_to(folder))).header["draws"]
        if not mark["size"] or (path.parent / "draws.nc").exists():
            continue
        rows = _records(path.with_suffix(".draws"), mark)
        # All the chains of ``sample`` shared one file, and each chain of a mixture had its own.
        shared, number = path.parent == folder, int(path.stem.removeprefix("chain-"))
        for chain in range(rows["sample_stats"]["distance"].shape[1]) if shared else [number]:
            own = _part(rows, np.s_[:, chain] if shared else np.s_[:])
            # NUTS knew no wall.
            stats = {"distance": 0 * own["sample_stats"]["potential_energy"]}
            yield chain, own["posterior"], stats | own["sample_stats"]


def _records(path: Path, mark: dict[str, Any]) -> dict[str, dict[str, np.ndarray]]:
    """Group → name → rows, from a file of records that a chain's state describes by its mark."""
    stored = path.read_bytes()[: mark["size"]]
    if zlib.crc32(stored) != mark["crc32"]:
        raise ValueError(
            f"{path} is damaged. Delete it and {path.stem}.nc to have that chain drawn again."
        )
    layout = np.dtype([("", kind, tuple(shape)) for *_, kind, shape in mark["fields"]])
    found: dict[str, dict[str, np.ndarray]] = {}
    for number, (group, name, *_) in enumerate(mark["fields"] if stored else ()):
        found.setdefault(group, {})[name] = np.frombuffer(stored, layout)[f"f{number}"]
    return found


def _part(groups: dict[str, dict[str, np.ndarray]], index: Any) -> dict[str, Any]:
    return {g: {n: np.array(x[index]) for n, x in group.items()} for g, group in groups.items()}


# Checkpoints of sample_net.


def earlier_net_draws(folder: Any, chain: int, count: int) -> Iterator[dict[str, Any]]:
    """Up to ``count`` draws of one chain in a mode's ``Checkpoint``, as group → name → array."""
    for record in _net_records(folder, chain, count):
        if "tempered" in (scores := record.get("held_out", {})):
            # The 16 temperatures under 1/2 were not tried.
            scores["tempered"] = np.pad(
                scores["tempered"], [(0, 16), (0, 0)], constant_values=np.nan
            )
        yield record


def _net_records(folder: Any, chain: int, count: int) -> Iterator[dict[str, Any]]:
    """Until format 2, a finished mode had its groups in one file.

    An unfinished chain had records of one size, which the file of its state described.
    """
    kept = ("posterior", "frozen", "predictions", "training_fit", "cycles", "held_out")
    state, records = f"chain-{chain}.nc", folder.folder / f"chain-{chain}.draws"
    if folder.has("finished.nc") and folder.has("draws.nc"):
        groups = folder.read("draws.nc").groups
        drawn = {n: groups[n] for n in kept if n in groups and "draw" in groups[n].dims}
        for draw in range(min(count, groups["sample_stats"].sizes["draw"])):
            yield {
                name: {key: array[chain, draw].values for key, array in group.items()}
                for name, group in drawn.items()
            }
        for group in groups.values():
            group.close()
    elif folder.has(state) and records.exists():
        found = _records(records, folder.read_arrays(state)[1]["draws"])
        found = {name: arrays for name, arrays in found.items() if name in kept}
        made = min((len(rows) for group in found.values() for rows in group.values()), default=0)
        if made < count:
            warnings.warn(
                f"An earlier release began {records}. Its {made} draws are kept, and the rest come "
                "from this release's sampler.",
                stacklevel=2,
            )
        yield from (_part(found, draw) for draw in range(min(made, count)))


# Checkpoints of fit_priors.

# For the checkpoint of one member. It is enough that the whole run's settings are compared.
_ANY_CALL: dict[str, Any] = {"settings": {}, "probes": {}, "output": {}}


@_from_format(1, "checkpoint")
def _priors_had_another_default(file: Opened) -> None:
    """The default method was VI, and members that were fitted otherwise would seem to disagree."""
    if (settings := file.header.get("settings", {})).get("function") == "fit_priors":
        settings["auto"] = settings["method"]


@_from_format(2, "checkpoint")
def _every_net_had_the_steady_chain(file: Opened) -> None:
    """So too here: a small net's true posterior would differ from the members that are done."""
    function, folder = file.header.get("settings", {}).get("function"), file.path.parent
    if function == "fit_priors" and any(folder.glob("prior-*/net")):
        file.header["settings"] |= {"auto": "langevin", "method": "langevin"}
    if function == "sample_net" and folder.match("prior-*/net"):
        file.header.update(_ANY_CALL)


@_from_format(2, "inference data", "credal set")
def _exact_was_within_the_wall(file: Opened) -> None:
    """Draws were marked exact even where a wall cut the posterior."""
    for path, region in file.groups.items():
        if path.endswith("region") and "binds" in region and region["binds"].any():
            for name in ("posterior", "predictions"):
                if (group := file.groups.get(path.removesuffix("region") + name)) is not None:
                    group.attrs["exact"] = 0


def member_folder(run: Path, name: str) -> str:
    """Format 2 had a folder for each longer attempt at a prior. The last with any work counts."""
    attempts = sorted(run.glob(f"{name}-longer-*/*.nc"))
    return attempts[-1].parent.name if attempts else name


def unfinished_member(member: Any, *, is_sampled: bool) -> Path | None:
    """If an earlier release left chains in a prior's ``Checkpoint``, a checkpoint that has them.

    ``sample_net`` goes on from a net's, and ``sample`` from any other.
    """
    if (member.folder / "net").exists():
        return member.folder / "net"
    if not (chains := sorted(member.folder.glob("chain-*"))):
        return None
    if not is_sampled:
        warnings.warn(
            f"An earlier release left the optimisation in {member.folder} unfinished. It had no "
            "draws yet, and begins again.",
            stacklevel=2,
        )
        return None
    if not (own := member.inner("continued")).has("run.nc"):
        # Each chain has its own files, as in a mode of a mixture.
        (mode := own.folder / "mode-1").mkdir(parents=True, exist_ok=True)
        for file in chains:
            shutil.copyfile(file, mode / file.name)
        own.write("run.nc", {}, _ANY_CALL)
    return own.folder


# Estimators and table runs.


@_from_format(1, "estimator")
def _the_net_was_a_bare_mlp(file: Opened) -> None:
    """Zeros switch off the linear part, the gains and the noise's dependence on the input."""
    about, posterior = file.header["estimator"], file.groups["posterior"]
    about["least_noise"] = 0.005
    inputs, *hidden, outputs = about["sizes"]
    shapes = {"input.log_gain": [inputs], "linear.kernel": [inputs, outputs]}
    shapes |= {"linear.bias": [outputs], "linear.log_gain": [], "log_gain": []}
    shapes |= {f"hidden.{number}.log_gain": [] for number in range(len(hidden))}
    if outputs == 1:
        shapes |= {"noise.kernel": about["sizes"][-2:], "noise.log_gain": []}
    for name in [name for name in shapes if name not in posterior]:
        shape = shapes[name]
        dims = ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(len(shape)))]
        posterior[name] = (
            dims,
            np.zeros([posterior.sizes["chain"], posterior.sizes["draw"], *shape]),
        )
    unused = {"low": -np.inf, "high": np.inf, "has_gaps": False, "linear_range": np.inf}
    scaling = file.groups["input_scaling"]
    for name, value in (unused | {"log_origin": np.nan}).items():
        scaling[name] = "feature", np.full(scaling.sizes["feature"], value)


@_from_format(2, "estimator")
def _scaling_was_by_column(file: Opened) -> None:
    if "r_hat" not in (region := file.groups["region"]):
        region["r_hat"] = "chain", np.full(region.sizes["chain"], np.nan)
    old = file.groups["input_scaling"]
    inputs = _by_input({name: array.values for name, array in old.items()})
    file.groups["input_scaling"] = inputs.assign_attrs(old.attrs)


def _by_input(old: dict[Any, np.ndarray]) -> xr.Dataset:
    """A value outside a column's limits counted as 0, and set a mark that was 2."""
    blank: dict[str, Any] = {"origin": 0.0, "unit": 1.0, "mean": 0.0, "scale": 1.0}
    blank |= {"linear_range": 0.0, "below": 0.0, "above": 0.0, "gap": 0.0}
    blank |= {"column": np.arange(len(old["mean"])), "low": old["low"], "high": old["high"]}
    plain = {"origin": old["mean"], "unit": old["scale"], "linear_range": old["linear_range"]}
    logs = {name: old.get(f"log_{name}", 1.0) for name in ("origin", "unit", "mean", "scale")}
    kinds: list[tuple[np.ndarray, dict[str, Any]]] = [
        (np.full(len(old["mean"]), True), plain),
        (np.isfinite(old["log_origin"]), logs),
        (old["has_gaps"].astype(bool), {"scale": np.inf, "gap": 2.0}),
        (np.isfinite(old["low"]), {"scale": np.inf, "below": 2.0}),
        (np.isfinite(old["high"]), {"scale": np.inf, "above": 2.0}),
    ]
    new = xr.Dataset()
    for name, usual in blank.items():
        parts = [np.broadcast_to(own.get(name, usual), has.shape)[has] for has, own in kinds]
        new[name] = "feature", np.concatenate(parts)
    return new


@_from_format(2, "checkpoint")
def _an_estimator_had_another_scaling(file: Opened) -> None:
    """Its modes predict only under that, which it does not hold. So it is found from the rows."""
    if (settings := file.header.get("settings", {})).get("function") == "fit":
        settings["earlier_scaling"] = True


def earlier_weights(y: np.ndarray, weights: np.ndarray, is_regression: bool) -> np.ndarray:
    """Weights that were not whole had a mean of 1, and a far target had none."""
    warnings.warn(
        "An earlier release began this checkpoint. Its modes are kept, and the fit goes on as that "
        "release's did: with its scaling of the columns and weights, and without far targets.",
        stacklevel=4,
    )
    if (weights % 1).any():
        weights = weights / weights[weights > 0].mean()
    if not is_regression:
        return weights
    low, high = _ordinary_range(y[weights > 0], weights[weights > 0], gap=20, share=0.05)
    return weights * ((low <= y) & (y <= high))


def earlier_scaling(x: np.ndarray, weights: np.ndarray, moments: Callable[..., Any]) -> xr.Dataset:
    """The group ``input_scaling``. ``moments`` gives the mean, sd and skewness under weights."""
    columns = []
    for values in x.T:
        present = ~np.isnan(values)
        own = {"mean": 0.0, "scale": np.inf, "low": -np.inf, "high": np.inf, "linear_range": 4.0}
        own |= {f"log_{name}": np.nan for name in ("origin", "unit", "mean", "scale")}
        if present.any():
            own |= _column_scaling(values[present], weights[present], moments)
        columns.append(own | {"has_gaps": not present.all()})
    return _by_input({name: np.array([own[name] for own in columns]) for name in columns[0]})


def _column_scaling(values: Any, weights: Any, moments: Callable[..., Any]) -> dict[str, float]:
    low, high = _ordinary_range(values, weights, gap=5, share=0.25)
    ordinary = (low <= values) & (values <= high)
    values, weights = values[ordinary], weights[ordinary]
    quantile = partial(np.quantile, method="inverted_cdf")
    least, first, middle, last = quantile(values, (0.002, 0.01, 0.5, 0.99), weights=weights)
    mean, sd, skewness = moments(values, weights)
    if 0 < weights[other := values != middle].sum() < weights.sum() / 2:
        sd = max(sd, quantile(np.abs(values[other] - middle) / 2, 0.5, weights=weights[other]))
    else:
        mean, sd, _ = moments(values.clip(first, last), weights)
    own = {"mean": mean, "scale": sd, "low": low, "high": high}
    if middle > least and skewness > 1:
        unit = (middle - least) / 4
        log_mean, log_sd, _ = moments(np.arcsinh(values / unit - least / unit), weights)
        own |= {"log_origin": least, "log_unit": unit, "log_mean": log_mean, "log_scale": log_sd}
    return own


def _ordinary_range(
    values: np.ndarray, weights: np.ndarray, gap: float, share: float
) -> tuple[float, float]:
    """Past a ``gap`` of so many spreads lay at most 2% of the rows, or one value in a ``share``."""
    distinct, codes = np.unique(values, return_inverse=True)
    shares = np.bincount(codes, weights) / weights.sum()

    def upper_limit(ascending: np.ndarray, shares: np.ndarray) -> float:
        first, few = (np.searchsorted(s.cumsum(), 0.02, "right") for s in (shares, shares[::-1]))
        most = max(few, shares[-1] <= share)
        for last in range(max(len(shares) - 1 - most, first + 2), len(shares) - 1):
            spread = ascending[last] - ascending[first]
            if ascending[last + 1] - ascending[last] > gap * spread:
                return float(ascending[last] + gap * spread / 2)
        return np.inf

    return -upper_limit(-distinct[::-1], shares[::-1]), upper_limit(distinct, shares)


@_from_format(1, "table run")
def _one_file_held_the_scores_too(file: Opened) -> None:
    """Its regions lay evenly around the mean, and its rows were held out at random."""
    file.header["about"] |= {"group": None, "time": None}
    for column in file.header["columns"]:
        column["last_year"] = 2068
    if "mean" in (scores := file.groups["held_out"]):
        scores["lower"] = scores["mean"] - scores["width"] / 2
        scores["upper"] = scores["mean"] + scores["width"] / 2


@_from_format(2, "table run")
def _distances_were_linear(file: Opened) -> None:
    """And a gap was filled with the column's median."""
    for column in file.header.get("columns", []):
        column["fill"] = column.pop("median")
    if (distance := file.groups.get("distance")) is not None:
        distance["scale"], distance["linear_range"] = xr.ones_like(distance["mean"]), np.inf
