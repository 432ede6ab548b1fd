"""The launcher, the command line and serving."""
