"""Hugging Face's `Trainer` on a mesh. Every rank acts as one process that sees whole batches."""
