"""Getting nodes and starting processes on them. Nothing here knows about training."""
