"""Gather the variables and constants of the nets that one saved model holds."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.job import Feed
from braidflow._tensor.deferred import prepare_feeds
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tools.serving.net import Net


class Tensors:
    """The real tensors of the jobs that are being saved, whole and by name."""

    def __init__(self) -> None:
        self._whole: dict[str, torch.Tensor] = {}
        self._sources: dict[str, torch.Tensor] = {}

    def adopt(self, net: Net, bound: Mapping[str, torch.Tensor]) -> Net:
        """Name constants by their content, so that recordings which hold equal ones are equal."""
        feeds: dict[str, Feed] = {}
        merged = {}
        for feed in net.job.feeds:
            if feed.kind == "variable":
                if self._sources.setdefault(feed.name, bound[feed.name]) is not bound[feed.name]:
                    raise SavedModelError(f"two different variables are called {feed.name!r}")
                if feed.name not in self._whole:
                    self._whole[feed.name] = _whole(bound[feed.name])
            elif feed.kind != "input":
                value = _whole(bound[feed.name])
                digest = hashlib.sha256(repr(feed.value.spec).encode())
                digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
                feed = Feed(f"constant-{digest.hexdigest()[:32]}", "constant", feed.value)
                self._whole.setdefault(feed.name, value)
            merged[feed.value] = feeds.setdefault(feed.name, feed).value
        job = replace(net.job, feeds=tuple(feeds.values())).with_feeds(merged)
        return Net(job, net.names)

    def used_by(self, nets: Iterable[Net]) -> dict[str, torch.Tensor]:
        feeds = (feed for net in nets for feed in net.job.feeds if feed.kind != "input")
        return {feed.name: self._whole[feed.name] for feed in feeds}


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    prepare_feeds([tensor])
    whole = tensor._whole() if isinstance(tensor, GlobalTensor) else tensor
    with torch_internals.no_torch_functions():
        if whole.is_meta:
            raise SavedModelError("a tensor on the meta device has no values to save")
        # A copy, since safetensors refuses tensors that share memory.
        return torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole.detach())
