"""Process groups, and the execution of boxing plans."""
