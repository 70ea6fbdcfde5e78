"""Records to model input: pruning, features, shared states, plans and padding."""
