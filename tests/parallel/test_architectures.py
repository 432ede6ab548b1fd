"""A sample of the sweep over the architectures of `transformers`."""

import sys

import pytest
from manual import ROOT

sys.path.insert(0, str(ROOT))

from compatibility.architectures import training

SAMPLE = [
    ("MptForCausalLM", "data"),
    ("DeepseekV3ForCausalLM", "tensor"),
    ("OPTForCausalLM", "pipeline"),
    ("DebertaV2ForSequenceClassification", "data"),
    ("LlamaWithDynamicRope", "data"),
    ("DetrForObjectDetection", "data"),
]


@pytest.mark.parametrize(("name", "layout"), SAMPLE)
def test_an_architecture_trains_like_pytorch(two_ranks, name, layout):
    for outcome in two_ranks(training.check, name, layout):
        assert outcome.verdict == training.TRAINS, outcome.cause
