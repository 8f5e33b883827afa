"""Fitting a model: the stages, the epoch loop, checkpoints and cost estimates."""
