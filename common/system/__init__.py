"""What differs between systems. No other folder tests the platform, or reads /proc.

Each function has its Linux way and its POSIX way side by side. It also takes the POSIX way where
Linux lacks the feature or refuses it, as a sandbox may. Where POSIX has no way, the function's
result says so, and its caller decides what the user must be told.
"""
