"""Graph Segment Training: partitions, the history table, and the objective."""
