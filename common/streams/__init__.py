"""Moving a command's output."""
