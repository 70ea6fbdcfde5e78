"""Describes devices, the slices that they come in, their tiles and links, and the roofline."""
