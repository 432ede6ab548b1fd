"""`global_function` programs. The public names are listed in `braidflow/_legacy_names.py`."""
