"""Interactions, and the ways to read, generate and split them."""
