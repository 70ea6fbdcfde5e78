"""Choosing among the variants of a program: bounds, then estimates, then measurements."""
