"""`import braidflow.as_oneflow` makes every later `import oneflow` give braidflow.

It is for notebooks and other processes that `braidflow run` did not start, and also holds where
the real OneFlow is installed.
"""

from braidflow._oneflow.alias import finder as _alias

__all__: list[str] = []

_alias.install()
