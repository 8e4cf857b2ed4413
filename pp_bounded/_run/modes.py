"""From places to warm chains in each mode, which shows which of the places are one."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pp_bounded._ensemble import causes, warmup
from pp_bounded._ensemble.chains import Chains
from pp_bounded._ensemble.lockstep import NUMPY
from pp_bounded._ensemble.walk import Walk, widened
from pp_bounded._mixture.cells import Cell, Landmark, highest
from pp_bounded._mixture.gaussians import Gaussian, log_volume
from pp_bounded._mixture.joining import Home, Trial
from pp_bounded._mixture.weights import lightest
from pp_bounded._placement.faults import StartError
from pp_bounded._sampler.correction import Point
from pp_bounded._sampler.region import longest_step
from pp_bounded._sampler.sampler import Sampler
from pp_bounded._sampler.scale import Scale
from pp_bounded._sampler.transition import Dynamics

from .call import Call
from .places import State, Surveyor

_FREE = 36
"""The transitions of a warm-up in which chains may show that two basins are one mode."""

_TRIAL = 24


class Modes:
    """Makes a call's ``state``, and moves its chains. ``tick`` counts their transitions."""

    def __init__(self, call: Call, state: State | None, tick: Callable[[int], Any]) -> None:
        self.call, self.tick, self.sampler = call, tick, Sampler.of(call.options)
        self.density = call.density()
        self._entropy = int(call.host.generator().integers(2**63))
        self._homes: dict[int, Home] = {}
        self.state = state or Surveyor(call, self.density, self.generator()).survey()

    def generator(self, *stream: int) -> np.random.Generator:
        """Each stage has its own, so that a resumed run draws as an unbroken one does."""
        return np.random.default_rng([self._entropy, *stream])

    @property
    def partitioned(self) -> bool:
        """Whether each mode is kept to a cell. Only a fixed wall would keep it from the rest."""
        return self.call.wanted.weighs_by("mass") or not self.sampler.bounded

    def cell(self, number: int | None) -> Cell | None:
        if len(self.state.modes) == 1 or not self.partitioned:
            return None
        return Cell(self.landmarks(), number)

    def landmarks(self) -> list[Landmark]:
        bounded = self.sampler.bounded
        return [
            Landmark(place.owner, gaussian, place.placement.region if bounded else None)
            for place in self.state.places
            for gaussian in (place.gaussian, *place.landmarks)
            if place.owner is not None
        ]

    def dynamics(self, number: int) -> Dynamics:
        return self.sampler.dynamics(self.density, self.state.places[number].placement)

    def walk(self, number: int, cell: Cell | None, *stream: int) -> Walk:
        """Without a ``cell`` the chains go free, but in one with no owner, to share its code."""
        generator, cell = self.generator(number, *stream), cell or self.cell(None)
        return Walk(self.density, self.dynamics(number), generator, cell, self.tick)

    def _share_time(self) -> None:
        """All the modes' chains would gain by one compiled walk, so their time counts together."""
        places = [(place, place.chains) for place in self.state.places if place.chains]
        spent = max(chains.spent for _, chains in places)
        for place, chains in places:
            place.chains = chains._replace(spent=spent)

    @property
    def _joining(self) -> bool:
        """Whether basins between which chains pass are one mode, as they are by default."""
        wanted = self.call.wanted
        return wanted.weighs_by("mass") and not (self.sampler.bounded or wanted.centers)

    def _scattered(self, number: int, among: list[int], generator: np.random.Generator) -> Point:
        """Points for this place's chains, drawn by turns from the Gaussians of some places."""
        place, (centers, draws) = self.state.places[number], np.empty((2, *self._shape))
        for row, other in enumerate(among[: len(draws)]):
            (center, scale, _), rows = self.state.places[other].gaussian, np.s_[row :: len(among)]
            centers[rows] = center
            draws[rows] = center + scale.times(generator.normal(size=draws[rows].shape))
        if place.chains is None and place.strays:
            draws[np.linspace(0, len(draws) - 1, len(place.strays)).astype(int)] = place.strays
        starts = np.where(np.isfinite(self.density.at(draws)[0])[:, None], draws, centers)
        region = place.placement.region
        return self.walk(number, None, 0).settled(region, region.offset(starts))

    @property
    def _shape(self) -> tuple[int, int]:
        return self.density.width, self.density.size

    def _first_chains(self, number: int) -> Chains:
        wanted, generator = self.call.wanted, self.generator(number, 1)
        region, _, fit, metric, step_size, *_ = self.state.places[number].placement
        metric = region.shape if metric is None else metric
        if self.sampler.bounded or wanted.centers:
            offsets = np.zeros(self._shape)
            if wanted.centers and wanted.starts:
                starts = region.offset(np.array([*map(self.call.host.flattened, wanted.starts)]))
                offsets = np.repeat(starts, len(offsets) // len(starts), axis=0)
                if (np.linalg.norm(offsets, axis=1) > region.radius).any():
                    raise StartError("init_params lies outside the region. Leave it out.")
            point = self.walk(number, None, 0).settled(region, offsets)
        else:
            point = self._scattered(number, [number], generator)
        longest = longest_step(NUMPY.xp, region, metric)
        pace = warmup.first_pace(step_size, self.density.size, longest)
        rounding = causes.rounding(self.density, region.position(point.offset), metric, generator)
        return Chains(region, fit, metric, pace, point, rounding, np.zeros(self.density.size, bool))

    def _warmed(self, number: int, cell: Cell | None, until: float = np.inf) -> Iterator[None]:
        place, goal = self.state.places[number], self.call.goal
        assert place.chains is not None
        while not place.chains.warm and place.chains.warmed < until:
            walk = self.walk(number, cell, 2, place.chains.warmed)
            place.chains = warmup.window(
                self.sampler, walk, place.chains, goal.num_warmup, goal.ess or 0
            )
            self._share_time()
            yield

    def _trial(self, number: int, guests: list[int], length: int) -> Trial:
        """Free transitions of this place's chains, from where they are or from the ``guests``."""
        chains, walk = self.state.places[number].chains, self.walk(number, None, 3, *guests[:1])
        assert chains is not None
        if guests:
            generator = self.generator(number, 4, guests[0])
            chains = chains._replace(point=self._scattered(number, guests, generator))
        block = walk(chains._replace(warm=True), length, hasty=True)[1]
        return Trial(*block.in_model(chains))

    def _join(self, number: int) -> None:
        """Give this place to an earlier mode, or later ones to it, if chains pass between."""
        places, width = self.state.places, self.density.width
        own = self._trial(number, [], length := max(8, 128 // width))
        for earlier in (m for m in self.state.modes if m < number and self._near(m, number)):
            if earlier not in self._homes:
                draws = self._trial(earlier, [], length)
                self._homes[earlier] = Home(draws, places[earlier].gaussian)
            taken = self._homes[earlier].has_taken(own, places[number].gaussian.center)
            # These chains can leave, but it is the earlier mode's that would have to come.
            if taken and self._trial(earlier, [number], 4).moved:
                self._welcome(earlier, {number: own})
                return
        later = [mode for mode in self.state.modes if mode > number and self._near(number, mode)]
        joined = {}
        for among in (later[begin : begin + width] for begin in range(0, len(later), width)):
            home, guests = Home(own, places[number].gaussian), self._trial(number, among, _TRIAL)
            for row, guest in enumerate(among):
                its = Trial(*(part[:, row :: len(among)] for part in guests))
                if home.has_taken(its, places[guest].gaussian.center):
                    joined[guest] = its
        self._welcome(number, joined)
        # A mode whose Gaussians miss its chains' ground, as on a shell, would have no cell there.
        ground, cell = own.positions.reshape(-1, self.density.size), self.cell(number)
        if cell and cell(ground).mean() < 0.5 and (sd := ground.std(axis=0)).all():
            places[number].landmarks.append(Gaussian(ground.mean(axis=0), Scale(sd), 0.0))

    def _welcome(self, number: int, guests: dict[int, Trial]) -> None:
        """Join these places to this one, whose warm-up then goes on with some of their chains.

        Short chains that all began in one basin would take too long to fill the others.
        """
        place, starts = self.state.places[number], list[np.ndarray]()
        assert place.chains is not None
        (region, *_), width = place.chains, place.chains.width
        for guest, trial in guests.items():
            self.state.hand_over(guest, number)
            starts += [*trial.positions[-1, : round(self.state.places[guest].share * width)]]
        if starts := starts[: width // 2]:
            offsets = region.offset(np.vstack([place.chains.positions[len(starts) :], starts]))
            point = self.walk(number, None, 0).settled(region, offsets)
            place.chains = place.chains._replace(point=point, warm=False)
            self._homes.pop(number, None)

    def _near(self, number: int, other: int) -> bool:
        """Whether a trial is worth its time. What is wrongly kept apart is still weighed."""
        own, guest = (self.state.places[n].gaussian for n in (number, other))
        size, chains = own.center.size, self.state.places[number].chains
        narrower = log_volume(own.scale) - log_volume(guest.scale)
        if chains is not None and chains.centring is not None:
            # A neck is not narrow to chains whose coordinates widen it.
            narrower += (
                chains.centring.log_volume(guest.center) - chains.centring.log_volume(own.center)
            )[0]
        return bool(narrower < size * np.log(20) and own.distance(guest.center) < 100 * size**0.5)

    def _confined(self, number: int) -> bool:
        """Bring this mode's chains into its cell. If none is there, it joins whichever has them."""
        place, cell = self.state.places[number], self.cell(number)
        assert place.chains is not None
        inside = np.ones(place.chains.width, bool) if cell is None else cell(place.chains.positions)
        if inside.any() and not inside.all():
            rows = np.where(
                inside, np.arange(inside.size), np.resize(inside.nonzero(), inside.size)
            )
            place.chains = place.chains.rows(rows)
        if not inside.any():
            owners = highest(self.landmarks(), place.chains.positions)[0].tolist()
            others = (mode for mode in self.state.modes if mode != number)
            self.state.hand_over(number, max(others, key=owners.count))
        return bool(inside.any())

    def warm_up(self) -> Iterator[None]:
        """Each mode in turn. The state is whole whenever this yields."""
        state, joining, goal = self.state, self._joining, self.call.goal
        for number, place in enumerate(state.places):
            if place.owner != number:
                continue
            if place.chains is None:
                place.chains = self._first_chains(number)
                self._share_time()
            if joining and goal.num_warmup is None and not place.chains.warmed:
                shares = np.array([state.places[mode].share for mode in state.modes])
                place.light = bool(lightest(shares, goal.slight)[state.modes.index(number)])
            if joining and not (place.tried or place.light) and len(state.modes) > 1:
                yield from self._warmed(number, None, _FREE)
                self._join(number)
                place.tried = True
            assert place.owner is not None
            yield from self._tuned(place.owner)
        for number in state.modes:
            if self._confined(number):
                self._widen(number)

    def _tuned(self, number: int) -> Iterator[None]:
        """The rest of a mode's warm-up, in its cell."""
        state, place = self.state, self.state.places[number]
        if not self._confined(number):
            return
        yield from self._warmed(number, self.cell(number), _TRIAL if place.light else np.inf)
        assert place.chains is not None
        if place.light:
            place.chains = place.chains._replace(warm=True, settled=False, thinning=1)
        if self._joining and number == 0 and not place.chains.settled and len(state.modes) > 1:
            # Masses rest on chains that mix within each mode. Let R-hat see all the basins.
            point = self._scattered(number, state.modes, self.generator(number, 5))
            chains = place.chains._replace(point=point)
            place.chains = self.walk(number, None, 6)(chains, _TRIAL)[0]
            for mode in state.modes:
                state.hand_over(mode, number)

    def _widen(self, number: int) -> None:
        place, goal = self.state.places[number], self.call.goal
        assert place.chains is not None
        if place.chains.settled and goal.num_warmup is None and place.sums is None:
            draws = max(goal.num_chains * goal.num_samples, 2.5 * (goal.ess or 0))
            place.chains = widened(self.walk(number, self.cell(number), 10), place.chains, draws)
