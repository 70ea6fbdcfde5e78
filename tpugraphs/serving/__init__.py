"""Predicts the latency and the throughput of a server of a language model, and plans one.

`sampling.py` estimates a few steps of an engine, and `steps.py` interpolates between them.
`schedule.py` works out which steps a stream of requests causes, and `deployment.py` puts the two
together. `estimate.py` and `planning.py` are the entries.
"""
