"""Turns a program into one device's share of it, and that share into kernels and a schedule.

`sources` compiles a function or a file to a `Source`, and `planning` makes a `Plan` of that.
"""
