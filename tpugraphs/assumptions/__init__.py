"""Every number and rule that decides an estimate, other than the devices' own in `devices.toml`.

Each has a unit, a meaning and a source. `python -m benchmarks.assumptions` lists them all.
"""
