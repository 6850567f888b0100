"""Whole jobs as the commands do them: planning, driving or following, then publishing."""
