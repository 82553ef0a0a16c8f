"""Calibration data for quantisation, and probability and threshold calibration of scores."""
