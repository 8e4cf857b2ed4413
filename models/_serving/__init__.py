"""From draws of a net to predictions, novelty and predictors, for both back ends."""
