"""A pipeline with one stage on each rank. The compiler places all but the blocks.

braidflow run --ranks 2 examples/pipeline.py
"""

from counting import Train, learn_to_count

import braidflow as flow
from braidflow.demo.byte_gpt import ByteGPT

flow.manual_seed(0)
mesh = flow.parallel.Mesh("cpu", pipeline=-1)
graph = Train(flow.parallel.lay_out(ByteGPT(context=8), mesh))
flow.parallel.set_stages(graph.model.blocks, mesh)
graph.config.set_gradient_accumulation_steps(4)
graph.config.set_pipeline_schedule("zero_bubble")
learn_to_count(graph, mesh)
