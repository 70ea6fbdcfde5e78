"""Models in ordinary Flax, as their users write them, on which the time model is checked.

Each is rebuilt from a row of `benchmarks/published/models.csv`. They are only ever traced, and so
their initial weights and their constants are whatever is shortest to write.
"""
