"""How long a program takes: its share on one chip, its kernels, their schedule, and seconds."""
