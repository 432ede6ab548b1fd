"""OneFlow's `one_embedding`: tables whose rows are found by key, and spread over the ranks."""
