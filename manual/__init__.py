"""Generates the help blocks in docs/ and the man pages. Run by `just docs`; not installed."""
