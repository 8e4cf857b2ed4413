"""Where a chain runs: the mode, its curvature, and the region around it."""
