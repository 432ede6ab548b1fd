"""ZeRO stage 3: each rank keeps a part of every parameter and of its optimizer state.

braidflow run --ranks 2 examples/zero.py
"""

from counting import Train, learn_to_count

import braidflow as flow
from braidflow.demo.byte_gpt import ByteGPT

flow.manual_seed(0)
mesh = flow.parallel.Mesh("cpu", data=-1)
graph = Train(flow.parallel.lay_out(ByteGPT(context=8), mesh))
graph.config.enable_zero(stage=3)
learn_to_count(graph, mesh)
