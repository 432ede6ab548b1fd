"""Save and load: braidflow's own format, and the files of OneFlow, PyTorch and Hugging Face."""

__all__: list[str] = []  # `flow.checkpoint.get` and `save` come from `legacy/`, at first use.
