"""Annotations, configs, variables and checkpoints."""

import numpy as np
import pytest
from legacy_support import close, configured, like, normal, variables

import braidflow as flow
from braidflow import typing as tp
from braidflow.errors import ArgumentError, CheckpointError, SessionError, VariableError

X, ONES = normal(5, 4), flow.ones_initializer()


def declaring(job_name="job", config=None, **options):
    def job() -> tp.Numpy:
        return flow.get_variable(**{"name": "w", "shape": (5, 4), "initializer": ONES, **options})

    job.__name__ = job_name
    return flow.global_function("predict", config)(job)


def test_results_take_the_annotated_form():
    @flow.global_function(flow.function_config())
    def nested(pair: tuple[like(X), like(X)]) -> tuple[list[tp.Numpy], dict[str, tp.ListNumpy]]:
        return [pair[0], pair[1] * 2], {"sum": pair[0] + pair[1]}

    @flow.global_function()
    def later(x: like(X)) -> tp.Callback[tp.Numpy]:
        return -x

    @flow.global_function()
    def future(x=like(X)):  # noqa: B008
        return {"x": (x,)}

    @flow.global_function()
    def nothing() -> None:
        pass

    (first, second), sums = nested((X, X))
    seen = [first, second / 2, sums["sum"][0] / 2, future(x=X).get()["x"][0].numpy()]
    later(-X)(seen.append)
    future(X).async_get(lambda result: seen.extend(result["x"][0].numpy_list()))
    flow.sync_default_session()
    close(np.stack(seen), np.stack([X] * 6))
    assert nothing() is None


def test_bodies_run_once_together_and_in_order():
    ran = []

    def define(name):
        def job():
            ran.append(name)

        job.__name__ = name
        return flow.global_function()(job)

    _, second = define("a"), define("b")
    assert not ran
    second(), second(), define("c")()
    assert ran == ["a", "b", "c"]
    flow.clear_default_session()
    with pytest.raises(AssertionError, match="has dropped b"):
        second()


def test_blob_names_lead_to_values_of_the_job():
    names = []

    @flow.global_function()
    def job(x: like(X)):
        with flow.scope.namespace("head"):
            y = flow.math.reduce_sum(x, 1, name="sum")
        names.extend(blob.logical_blob_name for blob in (x, y, y, y[:2]))

    blobs = job._recording().body.blobs
    assert [blobs[name].spec.shape for name in names] == [(5, 4), (5,), (5,), (2,)]
    assert names[:3] == ["Input_0/out", "head-sum/out_0", "head-sum/out_0"]


@pytest.mark.parametrize(
    "args, message",
    [
        ([X[:2]], r"x of job must have shape \(5, 4\), not \(2, 4\)"),
        ([np.float64(X)], "dtype float32, not float64"),
        ([X.tolist()], "an ndarray, not list"),
        ([], r"job takes \['x'\]"),
    ],
)
def test_a_wrong_input_says_what_is_expected(args, message):
    @flow.global_function()
    def job(x: like(X)) -> tp.Numpy:
        return x

    with pytest.raises(ArgumentError, match=message):
        job(*args)
    close(job(X), X)


def test_wrong_annotations_are_refused():
    def partly(x: like(X), y): ...

    def unknown() -> int: ...

    def mismatched(x: like(X)) -> tuple[tp.Numpy, tp.Numpy]:
        return (x,)

    for function in (partly, unknown):
        with pytest.raises(NotImplementedError):
            flow.global_function()(function)
    with pytest.raises(AssertionError, match="returns a tuple of 1"):
        flow.global_function()(mismatched)(X)


def test_one_process_is_told_once_how_to_use_ranks(recwarn):
    flow.env.init()
    flow.config.enable_debug_mode(True)
    flow.config.machine_num(1)
    flow.config.gpu_device_num(4)
    for name in "ab":
        close(declaring(name)(), np.ones_like(X))
    assert sum("braidflow run --ranks 4" in str(each.message) for each in recwarn) == 1
    with pytest.raises(SessionError, match="before the first call"):
        flow.config.gpu_device_num(2)


def test_config_defaults_apply_and_unknown_setters_fail():
    config = configured(
        default_data_type=flow.float64,
        default_initializer_conf=flow.constant_initializer(3),
        cudnn_buf_limit_mbyte=4,
    )
    close(declaring(config=config, initializer=None)(), np.full((5, 4), 3.0))
    with pytest.raises(AttributeError, match="enable_qat"):
        config.enable_qat(True)


def test_each_new_variable_draws_numbers_of_its_own():
    start = flow.random_normal_initializer()
    first, second = [declaring(name, name=name, initializer=start) for name in "ab"]
    assert not np.isin(first(), second()).any()


def test_variables_go_by_their_full_name():
    @flow.global_function()
    def job():
        with flow.scope.namespace("outer"), flow.scope.namespace("inner"):
            first = flow.get_variable("w", (2,), initializer=ONES)
            assert flow.get_variable("w", (2,)) is first
            with pytest.raises(VariableError, match="outer-inner-w already"):
                flow.get_variable("w", (2,), reuse=False)

    assert list(variables()) == ["outer-inner-w"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"shape": (4, 5)}, r"w is \(5, 4\) of torch.float32, not \(4, 5\)"),
        ({"dtype": flow.float64}, "not .* of torch.float64"),
        ({"name": "new", "initializer": None}, "needs an initializer"),
        ({"nd_sbp": ["B", "B"]}, "one sbp for each axis"),
        ({"distribute": flow.distribute.split(2)}, "cannot split axis 2"),
    ],
)
def test_a_bad_declaration_fails_only_its_function(options, message):
    good, bad = declaring("good"), declaring("bad", **options)
    with pytest.raises(AssertionError, match=message):
        bad()
    close(good(), np.ones_like(X))


def check_checkpoints(folder):
    job = declaring(distribute=flow.distribute.split(0))
    flow.load_variables({"w": X, "unknown": X})
    flow.checkpoint.save(folder / "a")
    assert (folder / "a/w/out").read_bytes() == X.tobytes()
    with pytest.raises(CheckpointError, match="absent or empty"):
        flow.checkpoint.save(folder / "a")
    flow.checkpoint.save(folder / "b", {"w": 2 * X})
    point = flow.train.CheckPoint()
    point.init()
    point.load(folder / "b")
    point.save(folder / "c")
    close(job(), 2 * X)
    saved = flow.checkpoint.get(folder / "c")["w"]
    assert (saved.shape, saved.dtype) == ((5, 4), flow.float32)
    close(saved.numpy(), 2 * X)
    with pytest.raises(RuntimeError, match="unknown"):
        flow.load_variables({"w": X, "unknown": X}, ignore_mismatch=False)
    with pytest.raises(VariableError, match=r"cannot take \(4, 5\)"):
        flow.load_variables({"w": X.T})
    close(job(), 2 * X)
    flow.clear_default_session()
    config = configured(default_initialize_with_snapshot_path=folder / "a")
    close(declaring(config=config)(), X)


def test_checkpoints(on_two_devices, tmp_path):
    on_two_devices(check_checkpoints, tmp_path)


def test_a_snapshot_that_has_lost_a_variables_file_is_refused(tmp_path):
    declaring()()
    flow.checkpoint.save(tmp_path)
    (tmp_path / "w/out").unlink()
    with pytest.warns(UserWarning), pytest.raises(CheckpointError, match="variable w has no file"):
        flow.checkpoint.get(tmp_path)


def test_snapshots_without_meta(tmp_path, capsys):
    (tmp_path / "w").mkdir()
    (tmp_path / "w/out").write_bytes(X.tobytes())
    (tmp_path / "snapshot_done").touch()
    config = configured(default_initialize_with_snapshot_path=tmp_path)
    with pytest.raises(CheckpointError, match=r"80 bytes, but shape .* needs 12"):
        declaring("small", config, shape=(3,))()
    close(declaring("fitting", config)(), X)
    close(flow.checkpoint.get(tmp_path)["w"].numpy(), X)

    @flow.global_function("predict", config)
    def absent() -> tp.Numpy:
        return flow.get_variable("v", (1,), initializer=ONES)

    assert absent() == 1
    assert f"{tmp_path}/v/out not found, will be initialized" in capsys.readouterr().out
