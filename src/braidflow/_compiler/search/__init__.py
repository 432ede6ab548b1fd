"""The cost model, the search for a layout, and the reports of `explain`."""
