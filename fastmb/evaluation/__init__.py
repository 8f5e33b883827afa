"""Accuracy on held-out purchases."""
