"""The queue operations, and their implementations in memory, SQLite and Redis."""
