"""Read models from files."""

from braidflow.checkpoint.pretrained import load_pretrained

__all__ = ["load_pretrained"]
