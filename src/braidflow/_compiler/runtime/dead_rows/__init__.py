"""Skip the rows of a batch that cannot reach a result, such as padding."""
