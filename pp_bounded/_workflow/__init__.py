"""Before and after a fit, for either host: other priors, further groups and predictions."""
