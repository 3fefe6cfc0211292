import common  # noqa: F401 (first of all, to make Ctrl-C silent)
