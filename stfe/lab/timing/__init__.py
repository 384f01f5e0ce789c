"""The work-precision benchmark of notebook 13: timed solves, the baselines, and their tables."""
