"""What runs inside a rank: the clock, the DeepSpeed engine and the training loop."""
