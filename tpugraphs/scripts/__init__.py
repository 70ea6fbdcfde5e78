"""Runs a user's unchanged script on absent devices, as far as its step, and records that step.

Three processes take part. The caller's is in `running.py`. It starts a supervisor, in
`supervisor.py`, which holds the time limit and outlives nothing. The supervisor starts the script's
own process, which `launch.py` guards and `watching.py` observes.
"""
