"""The HTTP client for an lq server, and the `lq work` worker that uses it."""
