"""The dicts that describe an embedding's tables and store, and what they mean."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from braidflow._base.errors import ArgumentError
from braidflow._oneflow.embedding.keys import Keys, Positions, Rows, scrambled, xxh64

Options = dict[str, Any]
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
"""A root that has a folder for each rank, or a list of those folders."""

_ARGUMENTS = {"uniform": ("low", "high"), "normal": ("mean", "std"), "constant": ("value",)}


def make_uniform_initializer(low: float, high: float) -> Options:
    """Describe new rows whose elements are uniform between `low` and `high`."""
    return {"type": "uniform", "low": low, "high": high}


def make_normal_initializer(mean: float, std: float) -> Options:
    """Describe new rows whose elements are normal."""
    return {"type": "normal", "mean": mean, "std": std}


def make_constant_initializer(value: float) -> Options:
    """Describe new rows whose elements are all `value`."""
    return {"type": "constant", "value": value}


def make_column_options(initializer: Options) -> Options:
    """Describe one column of a table, by its initializer."""
    return {"initializer": initializer}


def make_table_options(param: Options | list[Options]) -> Options:
    """Describe one table, by its initializer or by a list of its columns' options."""
    if not isinstance(param, (dict, list)):
        raise ArgumentError(f"a table takes an initializer or a list of columns, not {param!r}")
    return {"initializer" if isinstance(param, dict) else "columns": param}


def make_device_mem_store_options(
    persistent_path: Paths,
    capacity: int,
    size_factor: int = 1,
    storage_dim: int = -1,
    physical_block_size: int = 4096,
) -> Options:
    """Describe a store that keeps up to `capacity` rows, over all ranks, in memory.

    A row has `storage_dim` floats, by default `size_factor` times the embedding's width.
    """
    caches = [_full_cache(capacity, "device")]
    return _store(caches, persistent_path, capacity, size_factor, storage_dim, physical_block_size)


def make_cached_host_mem_store_options(
    cache_budget_mb: float,
    persistent_path: Paths,
    capacity: int,
    size_factor: int = 1,
    storage_dim: int = -1,
    physical_block_size: int = 4096,
) -> Options:
    """As `make_device_mem_store_options`. Rows in memory need no cache, so it uses no budget."""
    caches = [_partial_cache(cache_budget_mb, "device"), _full_cache(capacity, "host")]
    return _store(caches, persistent_path, capacity, size_factor, storage_dim, physical_block_size)


def make_cached_ssd_store_options(
    cache_budget_mb: float,
    persistent_path: Paths,
    capacity: int | None = None,
    size_factor: int = 1,
    storage_dim: int = -1,
    physical_block_size: int = 4096,
    host_cache_budget_mb: float = 0,
) -> Options:
    """Describe a store on disk. Each rank's cache takes at most the sum of the two budgets."""
    caches = [_partial_cache(cache_budget_mb, "device")]
    caches += [_partial_cache(host_cache_budget_mb, "host")] if host_cache_budget_mb else []
    limit = 0 if capacity is None else positive("capacity", capacity)
    return _store(caches, persistent_path, limit, size_factor, storage_dim, physical_block_size)


def _full_cache(capacity: int, memory: str) -> Options:
    rows = positive("capacity", capacity)
    return {"policy": "full", "capacity": rows, "value_memory_kind": memory}


def _partial_cache(megabytes: float, memory: str) -> Options:
    if not isinstance(megabytes, (float, Real)) or not 0 < float(megabytes) < math.inf:
        raise ArgumentError(f"a cache's budget is a positive number of MiB, not {megabytes!r}")
    return {"policy": "lru", "cache_memory_budget_mb": megabytes, "value_memory_kind": memory}


def _store(
    caches: list[Options], path: Paths, capacity: int, factor: int, dim: int, block: int
) -> Options:
    table = {"path": path, "physical_block_size": block, "capacity_hint": int(capacity)}
    store = {"caches": caches, "persistent_table": table}
    return {"kv_store": store, "size_factor": factor, "storage_dim": dim}


def positive(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ArgumentError(f"{name} is an int of at least 1, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class StoreSettings:
    """What one of the `make_..._store_options` functions has described."""

    paths: Path | list[Path]
    capacity: int | None
    cache_bytes: int | None
    """None if all rows are in memory."""
    storage_dim: int
    block_size: int

    @classmethod
    def of(cls, options: Mapping[str, Any], width: int) -> StoreSettings:
        if not isinstance(options, Mapping) or "kv_store" not in options:
            raise ArgumentError("store_options must come from a make_..._store_options function")
        caches, table = (
            options["kv_store"].get("caches", []),
            options["kv_store"]["persistent_table"],
        )
        full = [cache["capacity"] for cache in caches if cache["policy"] == "full"]
        budget = sum(cache.get("cache_memory_budget_mb", 0) for cache in caches)
        if (dim := options.get("storage_dim", -1)) == -1:
            dim = width * positive("size_factor", options.get("size_factor", 1))
        if positive("storage_dim", dim) < width:
            raise ArgumentError(f"a storage_dim of {dim} cannot hold a row of {width} weights")
        return cls(
            absolute(table["path"]),
            min(full) if full else table.get("capacity_hint") or None,
            None if full else int(budget * 2**20),
            int(dim),
            table.get("physical_block_size", 4096),
        )


def absolute(paths: Paths) -> Path | list[Path]:
    if isinstance(paths, (str, os.PathLike)):
        return Path(paths).absolute()
    return [Path(path).absolute() for path in paths]


class Initializer:
    """Computes new rows. An element depends only on the seed, its key, its place and its table."""

    def __init__(
        self,
        embedding_dim: int | Sequence[int],
        tables: Sequence[Options] | None,
        default: Options | None,
        seed: int,
    ) -> None:
        listed = embedding_dim if isinstance(embedding_dim, Sequence) else [embedding_dim]
        widths = [positive("embedding_dim", width) for width in listed]
        if not widths or (tables is not None and (not tables or isinstance(tables, Mapping))):
            raise ArgumentError("an embedding needs at least one column, and a list of tables")
        default = default or make_normal_initializer(0, 0.05)
        by_column = [_columns(table, len(widths), default) for table in tables or [{}]]
        # For each table and element: the offset, the scale, and whether it is normal.
        self._settings = np.repeat(np.array(by_column, np.float32), widths, axis=1)
        self.tables, self.width = len(by_column), sum(widths)
        self._seed, self._salts = int(seed), xxh64(np.arange(self.width), 0)

    def rows(self, keys: Keys, tables: Positions) -> Rows:
        bits = scrambled(xxh64(keys, self._seed)[:, None] ^ self._salts) >> np.uint64(41)
        uniform = (bits.astype(np.float32) + np.float32(0.5)) / np.float32(2**23)
        offset, scale, is_normal = (self._settings[:, :, at].take(tables, 0) for at in range(3))
        if is_normal.any():
            normal = torch.special.ndtri(torch.from_numpy(uniform)).numpy()
            return offset + scale * np.where(is_normal, normal, uniform)
        return offset + scale * uniform


def _columns(table: Options, count: int, default: Options) -> list[tuple[float, float, bool]]:
    if not isinstance(table, Mapping) or table.keys() - {"initializer", "columns"}:
        raise ArgumentError(f"a table must come from make_table_options, and {table!r} does not")
    columns = table.get("columns", [{"initializer": table.get("initializer", default)}] * count)
    if len(columns) != count:
        raise ArgumentError(f"a table has {len(columns)} columns, and embedding_dim has {count}")
    if any("initializer" not in column for column in columns):
        raise ArgumentError("each column of a table must come from make_column_options")
    return [_distribution(column["initializer"]) for column in columns]


def _distribution(initializer: Options) -> tuple[float, float, bool]:
    names = _ARGUMENTS.get(kind := initializer.get("type", ""))
    if names is None or initializer.keys() != {"type", *names}:
        raise ArgumentError(f"{initializer!r} is no uniform, normal or constant initializer")
    offset, second = float(initializer[names[0]]), float(initializer[names[-1]])
    scale = second if kind == "normal" else second - offset
    if not (math.isfinite(offset) and 0 <= scale < math.inf):
        raise ArgumentError(f"{initializer!r} needs finite numbers, low <= high and std >= 0")
    return offset, scale, kind == "normal"
