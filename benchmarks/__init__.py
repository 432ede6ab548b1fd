"""Race braidflow against PyTorch, JAX and OneFlow on whole training steps.

`race` starts `worker` processes, each of which times one step function from `steps`. `results`
holds the figures, `targets` judges them, and `report` and `chart` show them. Workers also run under
JAX's interpreter and OneFlow's, which is Python 3.10. Those lack PyTorch, so `workloads`, `models`,
`contestants`, `resident` and `worker` import no framework.

To add a layout, name it in `workloads.RANKS`, lay it out in `steps` and give it peers in
`contestants`. A model with `whole_run` is timed through `steps.Loop`, so a library's own loop can
race too.
"""
