"""A newcomer's mistakes, on two ranks. Each error must name the line that is marked `# here`."""

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import nn

import braidflow as flow
from braidflow.parallel import Mesh, lay_out

MISTAKES = {}


def mistake(cause, fix):
    def register(function):
        MISTAKES[function.__name__] = function, cause, fix
        return function

    return register


def mesh():
    return Mesh("cpu", data=-1)


def model():
    return lay_out(nn.Linear(4, 3), mesh())


def batch():
    return mesh().batch(torch.ones(6, 4))


def gpt2():
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, n_positions=4)
    return lay_out(transformers.GPT2Model(config), mesh())


class Train(flow.nn.Graph):
    def __init__(self, body=lambda model, x: model(x).sum().backward(), trains=True):
        super().__init__()
        self.model, self.body = model(), body
        if trains:
            self.add_optimizer(torch.optim.AdamW(self.model.parameters()))

    def build(self, x):
        return self.body(self.model, x)


@mistake("needs 8 ranks, and has 2", "braidflow run --ranks 8")
def too_few_ranks():
    Mesh("cpu", data=2, tensor=4)  # here


@mistake("mix local and global", "mesh.batch(data)")
def local_batch():
    Train(lambda model, x: model(x).sum().backward())(torch.ones(6, 4))  # here


@mistake("the same on every rank", "no DistributedSampler")
def each_rank_its_own_batch():
    mesh().batch(torch.full((4, 2), flow.env.get_rank()))  # here


@mistake("out of range for a tensor of shape (3,)", "lay_out takes an sbp by name")
def one_split_for_weight_and_bias():
    flow.to_global(model(), sbp=flow.sbp.split(1))  # here


@mistake("on the meta device", "flow.deferred()")
def meta_device():
    lay_out(nn.Linear(4, 3, device="meta"), mesh())  # here


@mistake("mix local and global", "mesh.batch(data)")
def each_rank_its_own_eager_batch():
    gpt2()(torch.full((2, 2), flow.env.get_rank()))  # here


@mistake("has no attribute 'config'", "super().__init__()")
def no_super_init():
    class Step(flow.nn.Graph):
        def __init__(self):
            self.config.enable_zero()  # here

    Step()


@mistake("cannot hold the optimizer", "add_optimizer()")
def optimizer_as_attribute():
    train = Train(trains=False)
    train.optimizer = torch.optim.SGD(train.model.parameters())  # here


@mistake("a graph is not a module", "model.eval()")
def graph_as_module():
    Train().eval()  # here


@mistake("no parameter gets a gradient", "call loss.backward() there")
def no_backward():
    Train(lambda model, x: model(x).sum())(batch())  # here


@mistake("does not require grad", "call it inside `build`")
def backward_after_the_call():
    loss = Train(lambda model, x: model(x).sum(), trains=False)(batch())
    loss.backward()  # here


@mistake("must not call step()", "the graph does")
def step_in_build():
    def body(model, x):
        model(x).sum().backward()
        optimizer.step()  # here

    train = Train(body, trains=False)
    train.add_optimizer(optimizer := torch.optim.SGD(train.model.parameters()))
    train(batch())


@mistake("needs the values of a tensor", "read it after the call")
def numpy_in_build():
    def body(model, x):
        print(model(x).sum().numpy())  # here

    Train(body)(batch())


@mistake("enable_zero", "before the graph's first call")
def setting_after_the_first_call():
    train = Train()
    train(batch())
    train.config.enable_zero()  # here


@mistake("cannot be cut along axis 0 into 4", "change the batch size")
def indivisible_batch():
    train = Train()
    train.config.set_gradient_accumulation_steps(4, exact=False)
    train(batch())  # here


@mistake("float64[6,4]", "cast the input with .to(dtype)")
def float64_from_numpy():
    Train(lambda model, x: model(x).sum().backward())(mesh().batch(np.ones((6, 4))))  # here


@mistake("neither model.safetensors", "flow.load(path, into=model)")
def folder_without_pretrained_weights():
    flow.load_pretrained(model(), ".")  # here


@mistake("mix local and global", "flow.load(path, into=model)")
def whole_weights_into_a_global_model():
    model().load_state_dict(nn.Linear(4, 3).state_dict())  # here


@mistake("has no storage of its own", "flow.save_pretrained(model, folder)")
def safetensors_of_a_global_model():
    safetensors.torch.save_file(gpt2().state_dict(), "tuned.safetensors")  # here


# The twentieth, a global tensor that one rank alone prints, takes a launcher: see the tests.
