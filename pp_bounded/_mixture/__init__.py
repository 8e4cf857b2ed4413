"""Several modes as one posterior."""
