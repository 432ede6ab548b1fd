"""The English tutorials of Oneflow-Inc/oneflow-documentation (d4dc26f4), with flowvision 0.2.2.

Needs matplotlib, and what `flowvision.py` needs. Each page's Python blocks run in order, in one
namespace that starts with `flow` and `nn`, since some pages forget to import them. Every edit is in
`EDITS` or in the page's `edits`, and every block that is left out is in its `skip`. The datasets
are small generated files. These pages do not run:

- parallelism/01_introduction and parallelism/04_launch have no Python.
- cookies/oneflow2onnnx needs the package oneflow-onnx, which reads OneFlow's own job messages.
- cookies/serving needs OneFlow's backend for Triton, which is a GPU container.
"""

from __future__ import annotations

import json
import re
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compatibility.harness import Harness, Row, row

CHECKOUTS = ["oneflow-documentation", "flowvision"]
DRIVERS = Path(__file__).parents[1] / "drivers"
EDITS = {'"cuda"': '"cpu"', ".cuda()": ".cpu()", "pretrained=True": "pretrained=False", ">>> ": ""}
FRAGMENT = "a fragment of another block"


@dataclass(frozen=True)
class Page:
    """Blocks are numbered from 0 among all of the page's fenced blocks."""

    path: str
    ranks: int = 1
    variant: str = ""
    dataset: str | None = None
    edits: Mapping[str, str] = field(default_factory=dict)
    skip: Mapping[int, str] = field(default_factory=dict)
    raises: Mapping[int, str] = field(default_factory=dict)
    """The mistakes that the page makes on purpose."""
    prints: Sequence[int] = ()
    """The blocks that must print just what the next block shows."""
    after: Mapping[int, str] = field(default_factory=dict)
    """Our own code, which checks the results. That of -1 comes before the page."""

    @property
    def name(self) -> str:
        return self.path + self.variant


LOSSES = "losses = [float(word.split()[0]) for word in printed().split('loss:')[1:]]\n"
FALLS = LOSSES + "assert losses[-1] < losses[0], losses"
FINITE = LOSSES + "assert losses and all(0 < loss < 10 for loss in losses), losses"


def _same(found: str, expected: str) -> str:
    return f"import numpy\nnumpy.testing.assert_allclose({found}, {expected}, 1e-4, 1e-4)\n"


def _product(result: str, *factors: str) -> str:
    return _same(f"{result}.numpy()", " @ ".join(f"{factor}.numpy()" for factor in factors))


def _learns(start: int, end: int, model: str, inputs: str = "") -> dict[int, str]:
    """For the pages that train a model to answer 1, and print nothing."""
    measure = f"{model}(flow.ones(4, 256{inputs}) / 9).softmax(1).numpy()[0, 1]"
    return {start: f"first = {measure}", end: f"assert {measure} > first * 1.05"}


PAGES = [
    Page("basics/01_quickstart", dataset="FashionMNIST", prints=[6], after={11: FALLS}),
    Page("basics/02_tensor", prints=[1, 5, 8, 16]),
    Page("basics/03_dataset_dataloader", dataset="FashionMNIST", prints=[4, 6]),
    Page("basics/04_build_network", prints=[1], after={5: "assert y_pred.shape == (1,)"}),
    Page(
        "basics/05_autograd",
        raises={5: "RuntimeError", 14: "RuntimeError"},
        prints=[3, 6, 8, 10, 12, 15, 17],
    ),
    Page("basics/06_optimization", after={7: _same("model.w.numpy()", "[[2], [3]]")}),
    Page("basics/07_model_load_save", after={6: _same("m2.weight.numpy()", "1")}),
    Page(
        "basics/08_nn_graph",
        dataset="CIFAR10",
        # The page has the names of an older flowvision.
        edits={
            "neural_style_transfer.stylenet": "style_transfer.stylenet",
            "import neural_style_transfer": "import fast_neural_style as neural_style_transfer",
        },
        skip={8: FRAGMENT},
        after={
            0: FINITE,
            3: _same("out.numpy()", "linear_model(input).numpy()"),
            7: FINITE,
            19: "assert os.listdir(MODEL_SAVE_DIR)",
            20: _same("out.numpy() / 255", "model(fake_image).numpy() / 255"),
        },
    ),
    Page("parallelism/02_sbp", 4, after={0: _product("Y2", "A0", "B0", "B1")}),
    Page(
        "parallelism/03_consistent_tensor",
        2,
        skip=dict.fromkeys([6, 7], "a transcript"),
        after={
            3: "assert x.to_local().shape == (2, 5)",
            9: "assert x_global.shape == (4, 5)",
            11: _product("y", "x", "w") + "assert str(y.sbp) == '(oneflow.sbp.split(dim=0),)'",
            15: _product("y", "x", "w") + "assert str(y.sbp) == '(oneflow.sbp.split(dim=1),)'",
        },
    ),
    Page("parallelism/04_2d-sbp", 4, after={11: "assert pred.numpy().shape == (2, 2, 2)"}),
    Page(
        "parallelism/05_ddp",
        2,
        dataset="CIFAR10",
        skip={7: "a shell command"},
        after={0: FINITE, 6: _same("m.w.numpy()", "[[2], [3]]")},
    ),
    Page(
        "parallelism/06_pipeline",
        2,
        skip=dict.fromkeys([3, 5], FRAGMENT),
        after={0: "assert graph_pipeline(x, y).numpy().mean() < loss.numpy().mean()"},
    ),
    Page(
        "cookies/activation_checkpointing",
        after=_learns(0, 2, "nn.Sequential(model_part1, model_part2)"),
    ),
    Page(
        "cookies/amp",
        after=_learns(0, 2, "model")
        | {1: "self = CustomGraph()", 3: "assert self(x, y).isfinite().all()"},
    ),
    Page("cookies/global_tensor", 2, after={11: _product("y", "x", "w")}),
    Page(
        "cookies/global_tensor_distributed",
        4,
        edits={"def forward(self, x)\n": "def forward(self, x):\n"},  # The page's syntax error.
        after={
            1: _product("out", "x", "w"),
            3: _product("out", "x", "w"),
            5: _product("out_stage1", "in_stage0", "w0", "w1"),
            7: _product("out_stage1", "in_stage0", "model.m_stage0.w", "model.m_stage1.w"),
            8: _product("out_stage1", "out_stage0", "graph.model.to(nn.Module).m_stage1.w"),
        },
    ),
    Page(
        "cookies/save_load",
        2,
        skip={0: FRAGMENT, 1: FRAGMENT, 4: "runs on four ranks"},
        after={2: _same("m.weight.numpy()", "numpy.ones((6, 2))")},
    ),
    Page(
        "cookies/save_load",
        4,
        "-pipeline",
        skip={0: FRAGMENT, 1: FRAGMENT, 2: "runs on two ranks"},
        # So that the result can be checked.
        edits={"    if call_cnt == 0:": "    states.append(state_dict)\n    if call_cnt == 0:"},
        after={
            -1: "states = []",
            4: _same("[state['System-Train-TrainStep'].item() for state in states]", "[1, 2]"),
        },
    ),
    Page(
        "cookies/torch2flow",
        edits={"torch.load(save_file)": "torch.load(save_file, weights_only=False)"},  # PyTorch 2.6
        skip={2: "needs torchvision and its weights", 3: "downloads weights"},
        after={1: _same("model_flow[0].weight.numpy()", "model_torch[0].weight.detach()")},
    ),
    Page(
        "cookies/transfer_learning",
        dataset="CIFAR10",
        edits={"Resize(224)": "Resize(32)"},
        after={11: FALLS},
    ),
    *(
        Page(
            "cookies/zero",
            2,
            f"-{stage}",
            edits={"# TODO: Set ZeRO": f"self.config.enable_zero(True, stage={stage})"},
            skip=dict.fromkeys([5, 6, 7, 8], "a fragment, which the edit puts in its place"),
            after=_learns(2, 4, "model", ", placement=P, sbp=B"),
        )
        for stage in (1, 2, 3)
    ),
    Page(
        "cookies/one_embedding",
        edits={"/your_path_to_ssd": "table"},
        after={
            5: "assert graph(ids_tensor) < loss\n"
            "embedding.eval()  # The next blocks use a name that the page does not define.\n"
            "embedding_lookup = lambda *ids: print(embedding(*map(flow.tensor, ids)).tolist())",
            6: "by_columns = eval(printed())",
            7: _same("eval(printed())", "numpy.reshape(by_columns, (6, 128))"),
        },
    ),
    Page(
        "cookies/oneflow_torch",
        skip={5: "needs a shell that has enabled the mock", 10: "a sketch"},
        after={
            8: "assert printed().split()[-1] == 'True'",
            9: "assert 'flow' not in torch.__name__",
            # The page expects a NameError, but block 9 has imported `torch` with the mock off.
            11: "assert 'flow' not in torch.__name__",
        },
    ),
]


def _steps(page: Page, text: str) -> Iterable[tuple[str, str, str | None]]:
    found = re.findall(r"^[ \t]*```+ *(\w*).*?\n(.*?)^[ \t]*```", text, re.DOTALL | re.MULTILINE)
    blocks = [textwrap.dedent(body) for _, body in found]
    setup = page.after.get(-1, "")
    if page.dataset:
        setup += (
            "import fake_datasets, flowvision, pathlib\n"
            f"fake_datasets.write(flowvision.datasets.{page.dataset}, pathlib.Path('data'), 128)"
        )
    yield "setup", setup, None
    for number, ((language, _), code) in enumerate(zip(found, blocks, strict=True)):
        if not language.startswith("py") or number in page.skip:
            continue
        for old, new in {**EDITS, **page.edits}.items():
            code = code.replace(old, new)
        yield f"block-{number}", code, page.raises.get(number)
        if number in page.prints:
            shown = blocks[number + 1].split()
            yield f"output-{number}", f"assert printed().split() == {shown!r}, printed()", None
        if number in page.after:
            yield f"check-{number}", page.after[number], None


def run_pages(harness: Harness, pages: Sequence[Page]) -> dict[str, str | None]:
    """Return the cause of each page's failure, or None. Pages of one size share their processes."""
    docs = harness.checkouts / "oneflow-documentation" / "en" / "docs"
    library = harness.copy("flowvision")
    shutil.rmtree(folder := harness.scratch / "tutorials", ignore_errors=True)
    folder.mkdir()
    failures: dict[str, str | None] = {}
    for ranks in sorted({page.ranks for page in pages}):
        plan = {
            page.name: [*_steps(page, (docs / f"{page.path}.md").read_text())]
            for page in pages
            if page.ranks == ranks
        }
        (file := folder / f"plan-{ranks}.json").write_text(json.dumps(plan))
        outcome = harness.run(
            f"tutorials-{ranks}",
            [DRIVERS / "run_pages.py", file],
            folder,
            ranks=ranks,
            offline=True,
            variables={"MPLBACKEND": "agg", "PYTHONPATH": str(library)},
        )
        for name in plan:
            results = [folder / name / str(rank) / "failure.json" for rank in range(ranks)]
            causes = [json.loads(r.read_text()) if r.exists() else outcome.failure for r in results]
            failures[name] = next(filter(None, causes), None)
    return failures


def check(harness: Harness) -> Iterable[Row]:
    failures = run_pages(harness, PAGES)
    by_page: dict[str, str | None] = {}
    for page in PAGES:
        by_page[page.path] = by_page.get(page.path) or failures[page.name]
    yield row("Tutorials", "the code of each page, on 1, 2 or 4 ranks", by_page)
