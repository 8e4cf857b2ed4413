"""From draws of a net to predictions, novelty and files, for both back ends."""
