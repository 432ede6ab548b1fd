"""An error names the user's line, the cause and the fix, once."""

import contextlib
import inspect
import pickle
import re
import warnings
from pathlib import Path

import pytest
import torch
from newcomer_mistakes import MISTAKES, Train, batch

import braidflow as flow
from braidflow import errors


def message_of(name, folder):
    with contextlib.chdir(folder), pytest.raises(Exception) as raised:
        MISTAKES[name][0]()
    return str(raised.value)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_the_line_the_cause_and_the_fix(two_ranks, name, tmp_path):
    function, cause, fix = MISTAKES[name]
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + n for n, text in enumerate(lines) if text.endswith("# here\n")]
    for message in two_ranks(message_of, name, tmp_path):
        assert f"{inspect.getfile(function)}:{line}: " in message
        assert cause in message and fix in message


def test_the_docs_list_as_many_mistakes():
    page = (Path(__file__).parents[2] / "docs/errors.md").read_text(encoding="utf-8")
    assert len(re.findall(r"(?m)^\| \d+ \|", page)) == len(MISTAKES) + 1 == 20


def test_one_rank_alone_prints_a_global_tensor(shell):
    source = """\
        import braidflow as flow
        x = flow.parallel.Mesh("cpu", data=2).batch([1.0] * 8)
        if flow.env.get_rank() == 0:
            print(x)
        x.mean().item()
        """
    shell.write("train.py", source)
    verdict = shell.run("--ranks", 2, "train.py").stderr.splitlines()
    assert sum("train.py:4: " in line for line in verdict) == 1
    assert sum("`if rank ==" in line for line in verdict) == 1


def test_an_error_of_every_rank_is_printed_once(shell):
    source = """\
        import braidflow as flow
        @flow.nn.Graph.trace
        def step(x):
            return x.sum().numpy()
        step(flow.parallel.Mesh("cpu", data=2).batch([1.0, 2.0]))
        """
    shell.write("train.py", source)
    printed = shell.run("--ranks", 2, "train.py").stderr
    assert printed.count("train.py:4: numpy()") == 1
    assert "[ERROR]" not in printed


def test_the_line_stands_once_in_a_quoted_or_pickled_error():
    error = errors.LayoutError(f"weight: {errors.LayoutError('too short')}")
    assert re.fullmatch(rf"{re.escape(__file__)}:\d+: weight: too short", str(error))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert str(errors.JobError("model.py:7: recorded there")) == "model.py:7: recorded there"
    assert str(errors.InferenceInputError("for a client")) == "for a client"


def test_an_error_in_a_library_names_both_lines():
    library = {"errors": errors}
    exec(compile("f = lambda: errors.JobError('no')", "/a/site-packages/b.py", "exec"), library)
    error, line = library["f"](), inspect.currentframe().f_lineno
    assert str(error) == f"{__file__}:{line}: in /a/site-packages/b.py:1: no"


def test_operands_that_do_not_fit_are_described():
    with pytest.raises(errors.ShapeError, match=r"mm cannot take \(float32\[2,3\], float32\[2,3"):
        flow.nn.Graph.trace(lambda x: x @ x)(flow.ones(2, 3))


def test_a_graph_may_use_the_names_that_it_lacks():
    graph = flow.nn.Graph()
    assert not hasattr(graph, "eval")
    graph.train, graph.eval = True, torch.nn.ReLU()
    assert graph.train is True and isinstance(graph.eval, torch.nn.ReLU)


def advice_for_graphs():
    def clipped(model, x):
        model(x).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def accumulating(train):
        train.config.set_gradient_accumulation_steps(2)
        train(batch())

    def scaling(train):
        train.set_grad_scaler(flow.amp.GradScaler())
        train(batch())

    def zero_on_local_tensors():
        train = Train(trains=False)
        train.model = torch.nn.Linear(4, 3)
        train.add_optimizer(torch.optim.SGD(train.model.parameters()))
        train.config.enable_zero()
        train(torch.ones(2, 4))

    def recompiling():
        graph = flow.nn.Graph.trace(lambda x, step: x * step)
        for step in range(20):
            graph(torch.ones(1), step)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Train(clipped)(batch())  # These five are sound.
        accumulating(Train())
        scaling(Train())
        accumulating(Train(clipped))
        scaling(Train(clipped))
        zero_on_local_tensors()
        recompiling()
    return [str(each.message) for each in caught if each.filename == __file__]


def test_a_graph_that_does_not_do_what_is_meant_warns_once(two_ranks):
    first, second = two_ranks(advice_for_graphs)
    expected = ["splits nothing", "args[1] was 15"]
    assert not second and len(first) == len(expected)
    assert all(part in message for part, message in zip(expected, first, strict=True))
