"""The HTTP server: connections, request parsing, access checks and routes."""
