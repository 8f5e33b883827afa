"""Reads raw event logs with DuckDB."""
