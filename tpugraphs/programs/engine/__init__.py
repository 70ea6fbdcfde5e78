"""One step of a serving engine such as vLLM, as a JAX program.

An engine keeps a paged cache, and gives each step a flat batch of tokens: one for each sequence
that it is decoding, and a chunk of the prompts that are waiting. `layout.py` divides a model among
the devices, `step.py` is what one device does, and `paged_attention.py` reads the cache.
"""
