"""Turns a program's kernels into seconds: it counts their work, times it, and reports on it."""
