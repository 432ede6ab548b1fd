"""Recompute each block during backward, instead of keeping its activations.

braidflow run --ranks 2 examples/recomputation.py
"""

from counting import Train, learn_to_count

import braidflow as flow
from braidflow.demo.byte_gpt import ByteGPT

flow.manual_seed(0)
mesh = flow.parallel.Mesh("cpu", data=-1)
graph = Train(flow.parallel.lay_out(ByteGPT(context=8), mesh))
for block in graph.model.blocks:
    block.to(flow.nn.graph.GraphModule).activation_checkpointing = True
learn_to_count(graph, mesh)
