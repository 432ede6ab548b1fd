"""Changing a tensor's layout, and going between local and global tensors."""
