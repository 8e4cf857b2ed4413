"""Training, sampling, predicting and serving: what JAX and torch share."""
