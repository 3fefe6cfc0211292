"""The command line: declarations, options, durations, exit statuses, help and completions."""
