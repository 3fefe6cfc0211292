"""`just stress`: the suite under sizes, crowds and accidents too slow for every test run."""

import os

# How long each random or fuzzing test goes on, and what its choices follow from.
SECONDS = int(os.environ.get("STRESS_SECONDS") or 60)
SEED = int(os.environ.get("STRESS_SEED") or 1)
