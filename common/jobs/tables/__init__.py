"""Reading stdin as a table: its cells, its header, and which of its lines are rows."""
