"""How fast scoring and training are, and why."""
