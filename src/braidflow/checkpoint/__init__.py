"""Save and load: braidflow's own format, and the files of OneFlow, PyTorch and Hugging Face."""

from braidflow.checkpoint.pretrained import load_pretrained

__all__ = ["load_pretrained"]
