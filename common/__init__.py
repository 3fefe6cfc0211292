"""The conventions that every runutils tool follows, one to a file."""

__version__ = "1.0.0"
