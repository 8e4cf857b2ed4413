"""Novelty: whether what each layer meets is typical of the training data."""
