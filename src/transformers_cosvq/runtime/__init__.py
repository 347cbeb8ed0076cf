"""Process groups, stores, memory maps, numerics and locks."""
