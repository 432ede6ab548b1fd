"""Starting and stopping the processes of a run. Collectives are in `braidflow.comm`."""

__all__: list[str] = []
