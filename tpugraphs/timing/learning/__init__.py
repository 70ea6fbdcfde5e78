"""Makes a time model from measurements.

This package fits and trains models, judges them on programs that are left out, calibrates one to
this machine, and stores them.
"""
