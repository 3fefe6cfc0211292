"""Generates the man pages. Run by `just docs`; not installed."""
