"""What the runutils tools share."""

__version__ = "3.0.0"
