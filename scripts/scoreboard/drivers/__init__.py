"""One program per quantizer, which runs in that quantizer's environment. Its only input is a `Job`."""
