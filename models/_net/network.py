"""What a back end makes of a user's net."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Signature
from typing import Any, Protocol

from .data import Inputs
from .mode import Arrays
from .priors import Site


class Net(Protocol):
    """A net as a pure function of named arrays.

    Attributes:
        sites: The arrays that are weights.
        aliases: Each name by which ``layers`` may choose a site → that site.
        default_sites: Those that are sampled unless ``layers`` says otherwise.
        optional: Frozen arrays, such as integer buffers, that a mode or a file may lack.
        has_norms: Whether it has layers, such as BatchNorm, whose statistics training can renew.
    """

    sites: dict[str, Site]
    aliases: dict[str, str]
    default_sites: list[str]
    optional: set[str]
    has_norms: bool
    signature: Signature

    def has_channels_first(self, ndim: int) -> bool:
        """Whether, by its library's custom, an output with so many axes may have them first."""

    def __call__(self, arrays: Arrays, inputs: Inputs, /) -> Any:
        """The output on a batch, in evaluation mode."""

    def before_activation(self, arrays: Arrays, inputs: Inputs) -> Any:
        """What the net's last softmax or sigmoid was given; None if that cannot be found."""


@dataclass
class Cut:
    """A net in two parts, of which only the upper has sampled weights.

    Attributes:
        below: From frozen arrays and a batch to a list of features, each with a row for each
            input. None for a batch on which the net takes another path.
        above: From weights, frozen arrays and those features to the output.
        model: The model of the upper part, once there is one.
    """

    below: Callable[[Arrays, Inputs], list[Any] | None]
    above: Callable[[Arrays, Arrays, Any], Any]
    model: Any = None
