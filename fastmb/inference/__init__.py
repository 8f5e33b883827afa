"""Ranking with a fitted model, and its file format."""
