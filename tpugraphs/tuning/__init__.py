"""From a JAX function to its candidate layouts, and their checked measurements."""
