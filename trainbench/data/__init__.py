"""Data sets: fetched once, pinned by SHA-256 and prepared before any run is timed."""
