"""Tensor and sequence parallelism, from the layouts of the weights.

braidflow run --ranks 2 examples/tensor_parallel.py
"""

from counting import Train, learn_to_count

import braidflow as flow
from braidflow.demo.byte_gpt import TENSOR_PARALLEL, ByteGPT

flow.manual_seed(0)
mesh = flow.parallel.Mesh("cpu", tensor=-1)
graph = Train(flow.parallel.lay_out(ByteGPT(context=8), mesh, TENSOR_PARALLEL))
graph.config.enable_sequence_parallel()
learn_to_count(graph, mesh)
