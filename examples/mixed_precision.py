"""Float16 products with float32 weights, and a loss scale that adapts.

braidflow run --ranks 2 examples/mixed_precision.py
"""

from counting import Train, learn_to_count

import braidflow as flow
from braidflow.demo.byte_gpt import ByteGPT

flow.manual_seed(0)
mesh = flow.parallel.Mesh("cpu", data=-1)
graph = Train(flow.parallel.lay_out(ByteGPT(context=8), mesh))
graph.config.enable_amp(dtype=flow.float16)
graph.set_grad_scaler(flow.amp.GradScaler(init_scale=1024))
learn_to_count(graph, mesh)
