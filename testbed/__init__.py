"""Scenarios in, measured results out: the two engines, training, scoring and the command line."""
