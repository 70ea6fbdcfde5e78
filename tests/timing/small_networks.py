"""Lets a network learn from the few kernels that a test can afford."""

from dataclasses import replace

from tpugraphs.assumptions.fits import fit_assumptions


def learning_from(kernels):
    """Returns a stand-in for `fit_assumptions`, by which so many kernels are enough."""
    return lambda platform: replace(fit_assumptions(platform), fewest_kernels=kernels)
