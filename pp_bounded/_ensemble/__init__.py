"""Many chains in lockstep: the search for modes, each mode's chains and warm-up, and its mass."""
