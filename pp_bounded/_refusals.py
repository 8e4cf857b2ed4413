"""What either host's kernel refuses in a model and in the values given for its sites."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pp_bounded._arguments import check_names
from pp_bounded._sampler.backend import Plate
from pp_bounded._sampler.options import Options

OWN_SPACE = "Give it in the model's own space."
FREE_SPACE = "It is unconstrained, and with several chains has a leading chain axis."


def checked_function(model: Any, potential_fn: Any, init_strategy: Any, start: str) -> Any:
    """Whichever of the two was given. ``start`` says where the host takes a chain's start."""
    function = potential_fn if model is None else model
    if (model is None) == (potential_fn is None) or not callable(function):
        raise ValueError("Give either a model or a potential_fn, and make it a function.")
    if init_strategy is not None and (model is None or not callable(init_strategy)):
        raise ValueError(
            "init_strategy must be one of the init_to_* functions, and needs a model. With a "
            f"potential_fn, give {start}."
        )
    return function


def check_no_data(args: Any, kwargs: Any) -> None:
    if args or kwargs:
        raise ValueError("A potential_fn takes no data from run(). Close over the data.")


def check_correction(options: Options, plate: Plate | None) -> None:
    if options.correction == "batch" and plate is None:
        raise ValueError(
            'correction="batch" needs a plate whose subsample_size is below its size. Add one, or '
            "leave correction out."
        )


def only_plate(plates: Sequence[Plate]) -> Plate | None:
    """The one subsampled plate, if there is any."""
    if len(plates) > 1:
        raise ValueError(
            f"The plates {[plate.name for plate in plates]} are all subsampled. BoundedMALA takes "
            "mini-batches from one plate: drop subsample_size from the others."
        )
    return plates[0] if plates else None


def undrawn(draws: Mapping[str, Callable[[], Any]]) -> str | None:
    """Why one of these sites cannot be simulated, though it has a density; None if all can."""
    for name, draw in draws.items():
        try:
            draw()
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            return (
                f"The distribution of {name!r} cannot be drawn from, which predictive draws need. "
                "A total_count must have an integer type, and NumPyro's Multinomial may need its "
                f"total_count_max. It raised {error!r}."
            )
    return None


def latent_in_plate(site: str, plate: Plate) -> str:
    return (
        f"The latent site {site!r} lies in the subsampled plate {plate.name!r}. Sample it outside, "
        "at full size, and index it with the plate's indices."
    )


def not_real(argument: str, dtype: Any) -> TypeError:
    return TypeError(f"{argument} must hold real numbers, not values of type {dtype}.")


def checked_sites(
    argument: str,
    values: Any,
    shapes: Mapping[str, tuple[int, ...]],
    hint: str,
    as_array: Callable[[str, Any], Any],
) -> dict[str, Any]:
    """``values`` as site → array, if it has exactly these names and shapes."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must be a dict with the latent sites {list(shapes)}.")
    check_names(argument, values, shapes)
    if missing := [name for name in shapes if name not in values]:
        raise ValueError(f"{argument} lacks the latent sites {missing}. Give a value for each.")
    arrays = {name: as_array(f"{argument}[{name!r}]", values[name]) for name in shapes}
    for name, array in arrays.items():
        if tuple(array.shape) != shapes[name]:
            raise ValueError(
                f"{argument}[{name!r}] has shape {tuple(array.shape)}, not {shapes[name]}. {hint}"
            )
    return arrays
