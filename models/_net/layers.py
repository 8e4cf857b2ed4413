"""Names of a net's layers. A layer is any dotted prefix of a site's name."""

from collections.abc import Iterable


def belongs(site: str, layer: str) -> bool:
    """Whether ``site`` is ``layer`` itself or one of the arrays under it."""
    return site == layer or site.startswith(layer + ".")


def check_layers(layers: Iterable[str], sites: Iterable[str], argument: str) -> None:
    """Refuse a name that selects nothing, which would otherwise be ignored in silence."""
    sites = list(sites)
    for layer in layers:
        if not (isinstance(layer, str) and any(belongs(site, layer) for site in sites)):
            known = dict.fromkeys(site.rpartition(".")[0] or site for site in sites)
            raise ValueError(
                f"{argument} names the unknown layer {layer!r}. Choose from: {', '.join(known)}."
            )
