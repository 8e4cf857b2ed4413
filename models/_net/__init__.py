"""A net as a probabilistic model, whichever library built it."""
