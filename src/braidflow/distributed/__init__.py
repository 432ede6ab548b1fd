"""Starting and stopping the processes of a run. Collectives are in `braidflow.comm`."""

from braidflow._base.namespaces import facade

facade(__name__)
