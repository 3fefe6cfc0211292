"""Starting a command, watching it and ending it."""
