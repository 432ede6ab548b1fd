import runpy
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from serving_helpers import launched, message_of, serving

import braidflow as flow
from braidflow import typing as tp
from braidflow._checkpoint.snapshots import read_snapshot
from braidflow.errors import InferenceInputError, SavedModelError
from braidflow.saved_model import ModelBuilder

EXAMPLE = Path(__file__).parents[2] / "examples" / "lenet_digits.py"


@pytest.fixture(autouse=True)
def fresh_session():
    flow.clear_default_session()
    yield
    flow.clear_default_session()


def function_of(body, shape=(4, 2, 3), config=None):
    """Return a global function, and the logical blob names that it notes when it compiles."""
    names = {}

    @flow.global_function("predict", config)
    def job(x: tp.Numpy.Placeholder(shape)) -> tp.Numpy:
        blobs = body(x)
        blobs = {"x": x, **(blobs if isinstance(blobs, dict) else {"y": blobs})}
        names.update({name: blob.logical_blob_name for name, blob in blobs.items()})
        return blobs["y"]

    job(np.ones(shape, np.float32))
    return job, names


def save(path, job, names):
    builder = ModelBuilder(path).ModelName("model").Version(1)
    builder.AddFunction(job).AddSignature("all").Input("x", names["x"]).Output("y", names["y"])
    builder.Save()
    return path


def two_layers(x):
    ones = flow.ones_initializer()
    hidden = flow.layers.dense(flow.flatten(x, 1), 5, kernel_initializer=ones, name="first")
    return {"hidden": hidden, "y": flow.layers.dense(hidden, 2, kernel_initializer=ones)}


def test_signatures_cut_the_job_at_their_blobs(tmp_path):
    job, names = function_of(two_layers)
    builder = ModelBuilder(tmp_path).ModelName("model").Version(3)
    graph = builder.AddFunction(job).AsDefault()
    graph.AddSignature("head").Input("hidden", names["hidden"]).Output("y", names["y"])
    whole = graph.AddSignature("whole").AsDefault().Input("x", names["x"])
    whole.Output("y", names["y"]).Output("hidden", names["hidden"])
    graph.AddSignature("unfed").Output("y", names["y"])
    builder.Save()
    assert read_snapshot(tmp_path / "3" / "variables")["first-weight"].shape == (5, 6)
    assert message_of(tmp_path / "3").default_graph_name == "job"
    hidden, y = launched(tmp_path).run("job", x=np.ones((7, 2, 3), np.float32))
    assert hidden.tolist() == [[6] * 5] * 7 and y.tolist() == [[30] * 2] * 7
    (tmp_path / "3" / "saved_model.pb").unlink()  # The text form serves as well.
    head = launched(tmp_path, signature_name="head")
    assert head.run("job", hidden=hidden[:1] / 2)[0].tolist() == [[15, 15]]
    assert list(head._models["job"].feeds) == ["Dense-weight", "Dense-bias"]
    with pytest.raises(SavedModelError, match="which the signature lacks"):
        launched(tmp_path, signature_name="unfed")


def test_the_builder_refuses_what_is_missing_or_repeated(tmp_path):
    job, names = function_of(two_layers)
    builder = ModelBuilder(tmp_path)
    graph = builder.AddFunction(job)
    signature = graph.AddSignature("a").Input("x", names["x"]).Output("y", names["y"])
    for call, fault in [
        (builder.Save, "no version"),
        (lambda: builder.Version(-1), "int from 0"),
        (lambda: builder.AddFunction(job), "function 'job' is added twice"),
        (lambda: builder.AddFunction(len), "takes a global function"),
        (lambda: graph.AddSignature("a"), "signature 'a' is added twice"),
        (lambda: signature.Input("x", names["hidden"]), "input 'x' is added twice"),
        (lambda: signature.Output("z", names["y"]), "blob .* is added twice"),
        (lambda: [builder.Version(1).Save() for _ in range(2)], "exists already"),
        (lambda: signature.Output("z", "no/such") and builder.Version(2).Save(), "no blob"),
    ]:
        with pytest.raises(ValueError, match=fault):
            call()


@pytest.mark.parametrize("recorded", [1, 4])
def test_reshapes_follow_the_batch(recorded, tmp_path):
    def body(x):
        x = flow.reshape(flow.transpose(x, [0, 2, 1]), (-1, 2, 3))
        return flow.matmul(flow.reshape(x, (x.shape[0], -1)), flow.constant(1.0, shape=(6, 1)))

    session = launched(save(tmp_path, *function_of(body, (recorded, 2, 3))))
    for size in (1, 3, 8):
        x = np.arange(size * 6, dtype=np.float32).reshape(size, 2, 3)
        assert session.run("job", x=x)[0].ravel().tolist() == x.sum((1, 2)).tolist()


def test_a_size_that_is_written_out_stays(tmp_path):
    session = launched(save(tmp_path, *function_of(lambda x: flow.reshape(x, (4, 6)))))
    assert session.run("job", x=np.ones((4, 2, 3), np.float32))[0].shape == (4, 6)
    with pytest.raises(InferenceInputError, match="cannot take a batch of 5: view"):
        session.run("job", x=np.ones((5, 2, 3), np.float32))


def test_outputs_that_need_a_change_of_a_variable_are_refused(tmp_path):
    def body(x):
        calls = flow.get_variable("calls", (1,), initializer=flow.zeros_initializer())
        return {"y": x * calls.detach().add_(1), "plain": x + 1}

    job, names = function_of(body)
    with pytest.raises(SavedModelError, match="changes calls"):
        launched(save(tmp_path / "counting", job, names))
    session = launched(save(tmp_path / "plain", job, names | {"y": names["plain"]}))
    assert session.run("job", x=np.ones((1, 2, 3), np.float32))[0].sum() == 12


def _save_from_ranks(path):
    flow.clear_default_session()
    config = flow.FunctionConfig()
    config.default_placement_scope(flow.scope.placement("cpu", "0:0-1"))
    job, names = function_of(lambda x: two_layers(x) | {"mean": x.mean([0])}, config=config)
    save(Path(path) / "rows", job, names)
    save(Path(path) / "mean", job, names | {"y": names["mean"]})
    flow.clear_default_session()


def test_a_function_on_two_ranks_loads_on_one(two_ranks, tmp_path):
    two_ranks(_save_from_ranks, str(tmp_path))
    x = np.ones((5, 2, 3), np.float32)
    assert launched(tmp_path / "rows").run("job", x=x)[0].tolist() == [[30, 30]] * 5
    assert launched(tmp_path / "mean").run("job", x=x[:4])[0].tolist() == [[1] * 3] * 2
    with pytest.raises(InferenceInputError, match="by the saved batch size"):
        launched(tmp_path / "mean").run("job", x=x)


def test_trained_lenet_is_served_by_a_fresh_process_with_the_same_predictions(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    training, (images, labels) = example["digits"]()
    train, predict = example["define_functions"]()
    for batch in example["batches"](*training):
        train(*batch)
    expected = predict(images)
    save(tmp_path, *function_of(example["lenet"], images.shape))
    with serving(tmp_path) as server, triton.InferenceServerClient(server.address) as client:
        assert server.lines == ["model version 1 joins requests up to 32 rows"]
        served = []
        for part in np.split(images, [1, 9]):
            tensor = triton.InferInput("x", list(part.shape), "FP32").set_data_from_numpy(part)
            served.extend(client.infer("model", [tensor]).as_numpy("y"))
    np.testing.assert_allclose(served, expected, atol=1e-4)
    assert np.array_equal(np.argmax(served, 1), expected.argmax(1))
    assert np.mean(np.argmax(served, 1) == labels) >= 0.95
