"""One module for each project: how to run it, and what counts as a pass."""
