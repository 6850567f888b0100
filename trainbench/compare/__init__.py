"""Two results side by side: how much faster, how surely, and what changed between them."""
