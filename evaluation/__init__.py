"""Judge the uncertainty in inference data from any sampler."""
