"""Loading a source model, and discovering its blocks, layers and experts."""
