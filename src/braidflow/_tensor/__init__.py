"""The kinds of tensor: local, global and lazy here, and what they are made of in the folders."""
