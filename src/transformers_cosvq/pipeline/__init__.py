"""The order of a run, its preflight checks, effort, bit allocation and resource estimate."""
