"""The network, and running it on plans."""
