"""A package, so that tests/common, tests/lq and the like do not hide the code they test."""
