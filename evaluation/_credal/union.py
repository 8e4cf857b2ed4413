"""The union of the members' highest density regions."""

from typing import Any

import numpy as np

from pp_bounded.evaluation._draws import check_share
from pp_bounded.evaluation._hdr.density import is_distribution
from pp_bounded.evaluation._hdr.dispatch import hdr, read_values
from pp_bounded.evaluation._hdr.regions import HDR, LabelSet
from pp_bounded.evaluation._predictions import read_probs

from .agreement import chance_gap, labels_agree
from .credal_set import check_same_inputs, members_of


def ihdr(members: Any, prob: float = 0.95, **options: Any) -> Any:
    """The union of the members' highest density regions; its gaps stay gaps.

    It holds at least `prob` under every member, and so under every mixture of them.

    Args:
        members: a :class:`CredalSet`, or a list or name → member mapping of anything that
            :func:`hdr` takes or returns.
        prob: the mass inside each member's region.
        options: passed to :func:`hdr` for each member.

    >>> from scipy.stats import norm
    >>> ihdr({"low": norm(0), "high": norm(5)})
    HDR(95% of ['low', 'high']: [-1.96, 1.96] ∪ [3.04, 6.96])
    """
    check_share(prob)
    regions: dict[str, Any] = {}
    sampled = []
    reading = {name: value for name, value in options.items() if name != "bounds"}
    for name, member in members_of(members).items():
        if not isinstance(member, HDR | LabelSet):
            given, member = member, hdr(member, prob, **options)
            if not is_distribution(given):
                sampled.append(read_values(given, **reading))
        elif member.prob != prob or options:
            raise ValueError(
                f"Member {name!r} is a finished region with prob={member.prob}. "
                "Pass that prob and no other option, or pass its draws."
            )
        regions[name] = member
    if all(isinstance(region, LabelSet) for region in regions.values()):
        check_same_inputs({name: region.included for name, region in regions.items()})
        union = LabelSet._union(regions)
        if len(sampled) < len(regions):
            return union
        return union._agreeing(labels_agree([read_probs(draws) for draws, _ in sampled]))
    if any(isinstance(region, LabelSet) for region in regions.values()):
        raise ValueError("Some members give labels and others intervals; supply one kind.")
    check_same_inputs({name: region._inputs for name, region in regions.items()})
    joined = HDR._union(regions)
    if len(sampled) < len(regions):
        return joined
    count, width = np.asarray(joined.count), np.asarray(joined.width)
    gap = np.minimum(count * chance_gap(sampled, width / count, prob), width / 2)
    return joined._agreeing(np.asarray(joined.disagreement) * width < gap)
