"""Race braidflow against PyTorch and OneFlow on whole training steps.

`race` starts `worker` processes, each of which times one step function from `steps`; `report`
prints the outcome. Workers also run under OneFlow's interpreter, which is Python 3.10 without
PyTorch, so `works`, `models`, `contestants` and `worker` import no framework.

To add a layout, name it in `works.RANKS` and write a function for it in each module of `steps`.
"""
