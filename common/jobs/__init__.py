"""The log and the directory of a job queue."""
