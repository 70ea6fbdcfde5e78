"""Files and arrays to records. Nothing here imports JAX."""
