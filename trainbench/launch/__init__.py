"""Gets nodes from a scheduler and starts processes on them. Nothing here knows about training."""
