"""Tells a user the results: an estimate, its findings and plots, and any regression in CI."""
