"""Each file here is the module of the same name under `oneflow._oneflow_internal`."""
