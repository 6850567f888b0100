"""Hydra composes a config once; the rest of the program sees only these frozen models."""
