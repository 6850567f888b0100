"""`bench`: the throughput of a model on synthetic batches, and the search for its best settings."""
