"""The data that the compiler works on: jobs, their scopes and options, and plans."""
