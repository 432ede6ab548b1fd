import pytest
import torch
import transformers as hf
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from training import B, S, Train, everyone, sgd, spread, whole

import braidflow as flow
from braidflow._compiler.runtime.program import Program
from braidflow._oneflow.proto import data, messages
from braidflow._oneflow.proto.jobs import job_from_message, job_to_message
from braidflow.errors import JobError, MessageError


def round_trip(job):
    message = job_to_message(job)
    again = job_from_message(message.SerializeToString())
    assert job_to_message(again) == message and str(again) == str(job)
    assert [op.origin for op in again.ops] == [op.origin for op in job.ops]
    layouts = [[v.layout for op in each.ops for v in op.outputs] for each in (job, again)]
    assert layouts[0] == layouts[1] and again.order == job.order
    return again


def assert_trains_alike_after_a_round_trip(make_graph, *batch):
    plain, read = make_graph(), make_graph()
    read._compile(*batch)
    step = read._latest
    round_trip(step.recorded)
    step.executable.program = Program(round_trip(step.job))
    for _ in range(2):
        assert_close(whole(read(*batch)), whole(plain(*batch)), rtol=0, atol=0)
    return str(step.executable.program.job)


def test_a_transformer_survives():
    def make_graph():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes))
        return Train(model, sgd(model.parameters()), lambda m, ids: m(ids, labels=ids).loss)

    assert "embedding" in assert_trains_alike_after_a_round_trip(
        make_graph, torch.arange(10).view(2, 5)
    )


def _parallel_round_trip(is_pipeline):
    def make_graph():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        flow.to_global(model, everyone(), B)
        graph = Train(model, sgd(model.parameters()), lambda m, x: m(x).square().mean())
        graph.config.set_gradient_accumulation_steps(2)
        for stage, block in enumerate(graph.model if is_pipeline else ()):
            block.config.set_stage(stage, flow.placement("cpu", [stage]))
        graph.config.enable_zero(not is_pipeline, stage=3, shard_min_size=1)
        return graph

    batch = spread(torch.arange(48.0).view(4, 3, 4) / 48, S(0))
    return assert_trains_alike_after_a_round_trip(make_graph, batch)


def test_parallel_jobs_survive(two_ranks):
    assert "S(0:1x_x3)" in two_ranks(_parallel_round_trip, False)[0]
    assert "transfer" in two_ranks(_parallel_round_trip, True)[0]


@pytest.fixture(scope="module")
def built():
    w = torch.arange(6.0).view(3, 2)
    with flow.job.build("written") as job, flow.scope.config(checkpointing=True):
        y = job.input("x", torch.ones(4, 3)) @ job.variable("w", w)
        job.output("y", y.add(torch.tensor([1.0, 2.0]), alpha=0.5).double())
    return job


def test_a_hand_built_job_loads_from_a_message_its_bytes_or_its_text(built):
    message, x = built.to_message(), torch.randn(4, 3)
    for form in (message, message.SerializeToString(), text_format.MessageToString(message)):
        loaded = flow.job.load(form, built.tensors)
        assert_close(loaded(x=x), built(x=x))
        assert loaded.to_message() == message
    with pytest.raises(JobError, match=r"'w'\] are missing"):
        flow.job.load(message, {})


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ("aten.mm.default", "aten.from_file.default", "not a tensor op"),
        ("aten.mm.default", "aten.save.default", "not a tensor op"),
        ("aten.mm.default", "os.path.join", "not a tensor op"),
        ('key: "alpha"', 'key: "alpha=print(1), beta"', "has no argument"),
        ('type: "Origin"', 'type: "Popen"', "no record"),
        ('text: "forward"', 'text: "sideways"', "in place of"),
        ('input: "w/out"', 'input: "v/out"', "nothing is called"),
        ("format_version: 1", "format_version: 2", "format 2"),
    ],
)
def test_an_unsound_message_is_refused(built, old, new, match):
    text = text_format.MessageToString(built.to_message())
    with pytest.raises(MessageError, match=match):
        job_from_message(text.replace(old, new))


@pytest.mark.parametrize("text", [b"written", b"w/out", b"checkpointing", b"Origin"])
def test_text_that_is_not_utf8_is_refused(built, text):
    encoded = built.to_message().SerializeToString()
    with pytest.raises(MessageError, match=r"not a valid Job: .*(UTF|utf)-8"):
        job_from_message(encoded.replace(text, b"\xf7" + text[1:]))


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 255))
def test_damage_gives_our_error_or_a_sound_job(built, position, flip):
    encoded = bytearray(built.to_message().SerializeToString())
    position %= len(encoded)
    with pytest.raises(MessageError):
        job_from_message(bytes(encoded[:position]))
    encoded[position] ^= flip
    try:
        job = job_from_message(bytes(encoded))
    except MessageError:
        return
    round_trip(job)


_LEAVES = st.one_of(
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text(),
    st.complex_numbers(),
    st.sampled_from([None, True, torch.bfloat16, torch.channels_last, torch.device("cuda", 1)]),
)


@given(st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.tuples(inner), max_leaves=6))
def test_arguments_keep_their_types_and_values(value):
    datum = messages.Datum()
    data.write(value, datum, None)
    read = data.Reader({}, ()).read(messages.Datum.FromString(datum.SerializeToString()))
    assert repr(read) == repr(value)
