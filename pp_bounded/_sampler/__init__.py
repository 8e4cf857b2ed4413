"""The mathematics of one chain, written once for any array library."""
