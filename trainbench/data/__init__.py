"""Data sets: fetched once, pinned by SHA-256 and prepared off the clock."""
