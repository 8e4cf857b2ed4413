"""Running chains: the driver, workers, checkpoints and the diagnosis."""
