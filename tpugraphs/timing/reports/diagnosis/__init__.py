"""Explains why a program takes its time and memory, and what would save some.

`dataflow` and `evidence` hold what is known of an estimated program. From that, `blame` assigns the
time and `buffers` the memory to the user's code. `findings` runs the searches of the other modules,
each of which looks for one common mistake.
"""
