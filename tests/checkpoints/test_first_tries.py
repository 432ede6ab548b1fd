"""A newcomer's wrong guesses about checkpoints and saved models each name the right call."""

import pytest
import torch

import braidflow as flow


class Predict(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, x):
        return self.model(x)


def test_each_wrong_guess_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.Linear(2, 3), torch.ones(4, 2)
    for step in (9, 10):
        flow.save(Predict(model).state_dict(), f"run/step-{step}")
    flow.saved_model.save(Predict(model), "saved", x, batch_sizes=[4])
    with flow.serving.InferenceSession() as session:
        for guess, fix in [
            (lambda: flow.save("path", model.state_dict()), "after the object"),
            (lambda: flow.load("run"), "such as run/step-10"),
            (lambda: flow.load("run/step-9", into=model), r"put \{'model': module\}"),
            (lambda: flow.load_pretrained(model, "./owner/name"), "no such file or folder"),
            (lambda: flow.load_pretrained(model, "run/step-9"), "into=model"),
            (lambda: flow.saved_model.save(model, "other", x), "put a module in a graph"),
            (lambda: session.load_saved_model("saved/1"), "one version of a model, so name"),
            (lambda: session.load_saved_model("run"), "flow.saved_model.save"),
            (lambda: session.run("saved", x=x.numpy()), r"call launch\(\)"),
        ]:
            with pytest.raises(flow.errors.BraidflowError, match=fix):
                guess()
    fresh = torch.nn.Linear(2, 3)
    flow.load("run/step-9", into={"model": fresh})
    assert torch.equal(fresh.weight, model.weight)
