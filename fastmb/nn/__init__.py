"""Modules to drop into any PyTorch model."""
