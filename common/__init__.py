"""What the runutils tools share."""

__version__ = "1.0.0"
