"""Process groups, and the execution of boxing plans.

As `flow.comm` this package also offers the collectives on local tensors, and nothing else is
public. They belong to a higher layer, so `braidflow/__init__.py` adds them.
"""
