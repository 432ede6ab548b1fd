"""Guards: find the Python state that `build` uses, and check it at every call.

Read them in this order: `locations` (where state is held), `code` (what a function may touch),
`objects` (what `build` can reach), `watcher` (what one run did touch), `footprint` (the result).
"""
