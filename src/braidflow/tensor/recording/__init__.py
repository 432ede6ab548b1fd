"""Appending the ops on lazy tensors to a job."""
