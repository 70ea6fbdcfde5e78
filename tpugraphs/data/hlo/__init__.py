"""XLA programs, and the tuning records that hold them, to records."""
