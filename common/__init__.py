"""What the runutils tools share."""

__version__ = "1.1.0"
