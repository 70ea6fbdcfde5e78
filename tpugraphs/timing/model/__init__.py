"""Turns the work of a program's kernels into seconds.

This package holds the learned corrections to the roofline, the timeline that adds kernels up, and
the interval around the total.
"""
