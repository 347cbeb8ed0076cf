"""Specs of the stored layers and tensors. `docs/format.md` is the specification."""
