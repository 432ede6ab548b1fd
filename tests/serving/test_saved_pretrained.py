import shutil

import pytest
import torch
import transformers
from serving_helpers import Predict, launched
from torch.testing import assert_close

import braidflow as flow


def images(size):
    return {"pixel_values": torch.randn(size, 3, 224, 224)}


def sentences(size):
    mask = torch.arange(16) < torch.randint(4, 17, (size, 1))
    return {"input_ids": torch.randint(1000, 20000, (size, 16)), "attention_mask": mask.long()}


@pytest.mark.parametrize(
    ("name", "kind", "batch"),
    [
        ("microsoft/resnet-50", "AutoModelForImageClassification", images),
        ("google-bert/bert-base-uncased", "AutoModel", sentences),
    ],
)
def test_a_pretrained_model_matches_eager_after_loading(name, kind, batch, tmp_path):
    try:
        model = getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    torch.manual_seed(0)
    flow.saved_model.save(Predict(model), tmp_path / "model", batch(2))
    with launched(tmp_path / "model") as session, torch.no_grad():
        shutil.rmtree(tmp_path / "model")
        for inputs in map(batch, (1, 3, 8)):
            arrays = session.run("model", **{key: x.numpy() for key, x in inputs.items()})
            found = dict(zip(session.list_outputs(), map(torch.from_numpy, arrays), strict=True))
            assert_close(found, dict(model(**inputs)), atol=1e-4, rtol=0)
