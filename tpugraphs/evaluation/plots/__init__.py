"""Pictures, as Matplotlib figures that need no screen."""
