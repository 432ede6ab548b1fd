"""Guards: find the Python state that `build` uses, and check it at every call."""
