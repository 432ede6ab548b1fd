"""`braidflow checkpoint`: show, verify and convert."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from braidflow._base.errors import CheckpointError
from braidflow._checkpoint import converting
from braidflow._checkpoint.formats import Opened, Options, opened
from braidflow._checkpoint.tree import Flattened, dtype_name
from braidflow._tensor.deferred.formulas import everything

app = typer.Typer(rich_markup_mode=None, help="Show, verify and convert checkpoints.")
_Source = Annotated[
    Path, typer.Argument(metavar="PATH", help="From braidflow, OneFlow, PyTorch or Hugging Face.")
]


@app.command()
def show(path: _Source) -> None:
    """List the tensors, with their dtypes and shapes."""
    with _reporting():
        found = opened(path, Options(defers=True))
        tensors = _tensors(found)
    print(f"{path}: {_summary(found, tensors)}")
    width = max((len(name) for name, _ in tensors), default=0)
    for name, tensor in tensors:
        name = name if name.isprintable() else ascii(name)
        print(f"{name:<{width}}  {dtype_name(tensor.dtype):<9} {list(tensor.shape)}")


@app.command()
def verify(path: _Source) -> None:
    """Check that nothing is missing, cut short or altered."""
    with _reporting():
        found = opened(path, Options(defers=True))
        tensors = _tensors(found)
        for tensor in found.own.tensors if found.own else ():
            tensor.check(everything(tensor.shape))
    verdict = "all checksums match" if found.own else "readable, though the values are not checked"
    print(f"{path}: {_summary(found, tensors)}: {verdict}")


@app.command()
def convert(
    path: _Source,
    target: Annotated[
        Path,
        typer.Argument(
            metavar="TARGET",
            help="A .pt, .pth, .bin or .safetensors file, or a folder for from_pretrained.",
        ),
    ],
    key: Annotated[
        str | None, typer.Option(metavar="A/B", help="Convert only this entry of nested dicts.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A config.json to copy, with the weights' own dtype."),
    ] = None,
) -> None:
    """Write whole tensors that torch.load or from_pretrained opens."""
    with _reporting():
        print(f"wrote {converting.convert(path, target, key, config)}")


def _tensors(found: Opened) -> list[tuple[str, Any]]:
    if found.own is not None:
        return [(tensor.name, tensor) for tensor in found.own.tensors]
    flat = Flattened(found.read())
    return list(zip(flat.names, flat.tensors, strict=True))


def _summary(found: Opened, tensors: list[tuple[str, Any]]) -> str:
    size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for _, tensor in tensors)
    return f"{found.format}, {len(tensors)} tensors, {size:,} bytes"


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        print(f"braidflow: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
