"""Conversion of any form of `dataset` to calibration and held-out token sequences."""

from .calibration import Calibration, check_dataset, load_calibration, prepare_calibration

__all__ = ["Calibration", "check_dataset", "load_calibration", "prepare_calibration"]
