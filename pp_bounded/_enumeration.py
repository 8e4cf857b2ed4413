"""Discrete latent sites, which the hosts sum out: what can still be said of each observation."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple


class Term(NamedTuple):
    """A sample site in a run in which each discrete site takes all its values, along a new axis."""

    shape: tuple[int, ...]
    plates: frozenset[str]
    observed: bool


class Enumeration(NamedTuple):
    """The discrete ``sites``. Their axes lie to the left of the ``nesting`` axes of the plates.

    ``observed`` names the one site that depends on them, if each of its rows has discrete values of
    its own, as in a mixture. ``hidden`` are the deterministic sites that depend on them.
    """

    sites: tuple[str, ...]
    nesting: int
    observed: str | None = None
    hidden: tuple[str, ...] = ()

    def with_terms(self, terms: Mapping[str, Term]) -> "Enumeration":
        """With ``observed`` filled in, if the model has such a site."""
        touched = {name: term for name, term in terms.items() if self._axes(term.shape)}
        others = [name for name in touched if name not in self.sites]
        axes = {axis for term in touched.values() for axis in self._axes(term.shape)}
        local = (
            len(others) == 1
            and touched[others[0]].observed
            and len({term.plates for term in touched.values()}) == 1
            and len(axes) == len(self.sites)
        )
        return self._replace(observed=others[0] if local else None)

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        return [axis for axis in range(-len(shape), -self.nesting) if shape[axis] > 1]

    def marginal(self, logsumexp: Any, log_probs: Mapping[str, Any]) -> Any:
        """The pointwise log density of ``observed``, from the log densities of such a run."""
        assert self.observed is not None
        joint = sum((log_probs[name] for name in self.sites), log_probs[self.observed])
        return logsumexp(joint, tuple(range(joint.ndim - self.nesting)))

    def check_local(self) -> None:
        if self.observed is None:
            raise ValueError(
                f"The discrete sites {list(self.sites)} are summed out, and they tie several "
                "observations or sites together, so those have no densities or predictives of "
                "their own. Leave these groups out, and draw the sites with the host's "
                "infer_discrete."
            )


def warn_of_hidden(summed: Enumeration | None) -> None:
    if summed and summed.hidden:
        warnings.warn(
            f"The deterministic sites {list(summed.hidden)} are left out of the draws, because "
            f"they depend on {list(summed.sites)}, which are summed out. The host's infer_discrete "
            "gives them.",
            stacklevel=2,
        )


def objection(name: str, *, enumerable: bool, subsampled: bool) -> str | None:
    """Why a discrete latent site cannot be summed out, if it cannot."""
    if not enumerable:
        return (
            f"The latent site {name!r} is discrete, and has too many values to sum out. Give it a "
            "distribution with a finite support, or sum it out yourself."
        )
    if subsampled:
        return (
            f"The latent site {name!r} is discrete, and cannot be summed out on mini-batches. Drop "
            "subsample_size, or use a mixture distribution."
        )
    return None
