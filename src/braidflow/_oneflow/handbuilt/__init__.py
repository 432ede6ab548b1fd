"""Jobs that a program opens, fills and closes itself."""
