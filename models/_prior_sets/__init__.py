"""Fitting one model under several priors."""
