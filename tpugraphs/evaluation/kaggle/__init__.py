"""The contest's submission file: its form, writing one, and scoring one."""
