"""The ops in plain PyTorch, for any device and dtype."""
