"""The basins of a call, each as a place for chains, and all that a run knows of them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from pp_bounded._ensemble.chains import Chains
from pp_bounded._ensemble.lockstep import NUMPY, Batched
from pp_bounded._mixture.gaussians import Gaussian
from pp_bounded._mixture.search import MOST_BASINS, Basin, find_basins
from pp_bounded._mixture.starts import drawn_starts
from pp_bounded._mixture.weights import ModeWarning, coincide
from pp_bounded._placement.faults import Curvature, Search, StartError, check_region, refuse
from pp_bounded._placement.mode_search import Mode
from pp_bounded._placement.placement import Origin, Placement, around
from pp_bounded._sampler.options import Options
from pp_bounded._sampler.scale import Scale

from .call import Call


@dataclass
class Place:
    """A basin, and its chains once it has some.

    It belongs to the mode of the place whose number is its ``owner``, or has failed if that is
    None. ``members`` are the searches or centres that led to it. ``tried`` says that it is known
    which other basins are joined to it. ``sums`` are over its chains' transitions, and ``mark``
    is that of their draws. A mode's ``landmarks`` take its cell as far as its chains go. One whose
    ``share`` seems too slight to show is ``light``, and gets only a short warm-up and a few draws.
    """

    gaussian: Gaussian
    placement: Placement
    members: list[int]
    owner: int | None
    strays: list[np.ndarray]
    chains: Chains | None = None
    tried: bool = False
    sums: np.ndarray | None = None
    mark: tuple[int, int] = (0, 0)
    landmarks: list[Gaussian] = field(default_factory=list)
    share: float = 1.0
    light: bool = False


@dataclass
class State:
    """All that a run knows. ``searches``, ``unexamined`` and ``last`` are its ``Survey``'s.

    The cells have been ``redrawn`` so many times, and still keep a mode's chains from this
    ``unreached`` share of its mass. ``final`` is the call's.
    """

    places: list[Place] = field(default_factory=list)
    searches: int = 0
    unexamined: int = 0
    last: int = -1
    redrawn: int = 0
    unreached: float = 0.0
    final: bool = False

    @property
    def modes(self) -> list[int]:
        return [number for number, place in enumerate(self.places) if place.owner == number]

    @property
    def unexplained(self) -> int:
        """The unexamined searches, unless they probably ended in more ripples of a known mode.

        That is so if the last basins were a mode's, and it has a quarter of all. Another like it
        would then have been seen.
        """
        owners = [place.owner for place in self.places if self.last in place.members]
        ripples = sum(place.owner in owners for place in self.places)
        return self.unexamined * (len(self.modes) > 1 and ripples < MOST_BASINS / 4)

    def void_draws(self) -> None:
        for place in self.places:
            place.sums, place.mark = None, (0, 0)

    def hand_over(self, number: int, owner: int | None) -> None:
        for place in self.places:
            place.owner = owner if place.owner == number else place.owner


def give_up(call: Call, numbers: list[int], error: Exception, *, last: bool) -> None:
    """Leave out the modes that the user knows by these numbers, if others are left."""
    if last or not call.wanted.listed:
        raise error
    for number in numbers:
        text = f"Mode {number + 1} is left out of the mixture. {error}"
        warnings.warn(text, ModeWarning, stacklevel=2)


class Surveyor:
    """Finds the places of a call."""

    def __init__(self, call: Call, density: Batched, generator: np.random.Generator) -> None:
        self.call, self.density, self.generator, self.state = call, density, generator, State()
        self.state.final = call.final
        self._failures: dict[int, Exception] = {}

    def _examine(self, position: np.ndarray) -> None:
        usable = np.isfinite(self.density.at(position[None])[0][0])
        self.call.host.examine(position, usable=usable)

    def _basins(self) -> Iterator[tuple[list[int], Any, Basin | None]]:
        """The numbers by which the user knows each, with its centre or what a search found."""
        (host, _, _, wanted, *_), generator = self.call, self.generator
        if wanted.centers:
            yield from (([n], center, None) for n, center in enumerate(wanted.centers))
            return
        given = [host.flattened(start) for start in wanted.starts or ()]
        for number, start in enumerate(given):
            try:
                self._examine(start)
            except StartError as error:
                self._failures[number] = error
        left, examined = iter(given), bool(given)

        def starts(count: int) -> np.ndarray:
            nonlocal examined
            points = (
                np.array([*islice(left, count)])
                if given
                else drawn_starts(host, self.density, count, generator)
            )
            if not examined:
                self._examine(points[np.argmin(self.density.at(points)[0])])
                examined = True
            return points

        every = not wanted.weighs_by("mass")
        if len(self._failures) < max(len(given), 1):
            survey = find_basins(self.density, starts, wanted.searches, generator, every=every)
            _, self.state.searches, self.state.unexamined, self.state.last = survey
            basins = sorted(survey.basins, key=lambda one: wanted.listed and min(one.starts))
            yield from ((sorted(basin.starts), None, basin) for basin in basins)

    def survey(self) -> State:
        places = self.state.places
        for members, center, basin in self._basins():
            try:
                place = self._site(members, center, basin)
            except StartError as error:
                self._failures |= dict.fromkeys(members, error)
                continue
            own = place.gaussian.center, place.placement.fit.sigma
            twins = (s for s in places if coincide(*own, s.gaussian.center, s.placement.fit.sigma))
            if twin := next(twins, None):
                twin.members += members
            else:
                places.append(place)
        for number in sorted(self._failures):
            give_up(self.call, [number], self._failures[number], last=not places)
        return self.state

    def _site(self, members: list[int], center: Any, basin: Basin | None) -> Place:
        """The Laplace approximation is taken only where something rests on it."""
        host, options, _, wanted, *_ = self.call
        plain = isinstance(options.curvature, str) and options.curvature == "auto"
        if basin and plain and not (options.bounded or wanted.weighs_by("evidence")):
            (position, scale, _), at_bottom = basin.gaussian, basin.bottom == basin.gaussian.center
            search = Search.CONVERGED if basin.converged and at_bottom.all() else Search.UNFINISHED
            codes = np.int32(search), np.int32(Curvature.USABLE)
            mode = Mode(position, scale, *codes, 0 * position, np.False_)
        else:
            mode = _in_float64(host.to_numpy(host.locate(options, center, basin and basin.bottom)))
            if basin and mode.search == Search.NO_MODE:
                mode = mode._replace(position=basin.gaussian.center, scale=basin.gaussian.scale)
        placement = _placed(options, replace(self.density, backend=NUMPY), mode, center is not None)
        if center is not None:
            self._examine(mode.position)
        gaussian = Gaussian(mode.position, mode.scale, 0.0)
        strays, share = (basin.strays, basin.share) if basin else ([], 1.0)
        return Place(gaussian, placement, members, len(self.state.places), strays, share=share)


def _in_float64(mode: Mode) -> Mode:
    scale = Scale(*(None if part is None else np.asarray(part, float) for part in mode.scale))
    return mode._replace(position=np.asarray(mode.position, float), scale=scale)


def _placed(options: Options, density: Batched, mode: Mode, given: bool) -> Placement:
    """Chains in lockstep need no wall to guard their warm-up, so the default one is left out."""
    placement = around(options, density, mode, Origin(None, mode.position))
    assert placement.faults is not None
    if given:
        bad = [
            n for n, part in density.slices.items() if not np.isfinite(mode.position[part]).all()
        ]
        refuse("bad_center", bad, "init_params")
    blame = {name: mode.blame[part].max(initial=0) for name, part in density.slices.items()}
    check_region(placement.faults, blame, "init_params")
    radius = placement.region.radius if options.bounded else np.float64(np.inf)
    return placement._replace(region=placement.region._replace(radius=radius), faults=None)
