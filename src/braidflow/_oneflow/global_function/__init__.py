"""`global_function` programs. The public names are listed in `_oneflow/late_names.py`."""
