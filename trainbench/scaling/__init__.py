"""Scaling studies: measuring at several sizes, profiling the step, and predicting larger sizes."""
