"""Estimates from the TPU compiler, which runs without a TPU."""
