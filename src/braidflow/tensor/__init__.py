"""Local, global and lazy tensors, and the recorder that appends their ops to a job."""
