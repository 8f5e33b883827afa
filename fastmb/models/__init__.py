"""Trainable models: parameters, loss and one training step."""
