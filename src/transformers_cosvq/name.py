"""The `quant_method` name and the package version. Imported at interpreter startup: add no imports."""

QUANT_METHOD = "cosvq"
VERSION = "0.2.0"
