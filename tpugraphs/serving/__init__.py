"""Predicts the latency and the throughput of a server of a language model, and plans one.

`steps.py` estimates a few steps of an engine and interpolates between them. `schedule.py` works out
which steps a stream of requests causes. `estimate.py` and `planning.py` put the two together.
"""
