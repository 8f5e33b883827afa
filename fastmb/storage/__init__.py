"""Atomic writes and versioned tensor files."""
