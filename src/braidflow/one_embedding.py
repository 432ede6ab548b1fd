"""Embeddings whose rows are found by any 32- or 64-bit key, and spread over the ranks."""

from braidflow._base.namespaces import facade
from braidflow._oneflow.embedding.module import (
    Embedding,
    MultiTableEmbedding,
    MultiTableMultiColumnEmbedding,
)
from braidflow._oneflow.embedding.optimizers import Ftrl, Optimizer, SmartDecayAdam
from braidflow._oneflow.embedding.options import (
    make_cached_host_mem_store_options,
    make_cached_ssd_store_options,
    make_column_options,
    make_constant_initializer,
    make_device_mem_store_options,
    make_normal_initializer,
    make_table_options,
    make_uniform_initializer,
)
from braidflow._oneflow.embedding.snapshots import PersistentTableReader, PersistentTableWriter

make_table = make_table_options
make_persistent_table_reader = PersistentTableReader
make_persistent_table_writer = PersistentTableWriter

__all__ = [
    "Embedding", "Ftrl", "MultiTableEmbedding", "MultiTableMultiColumnEmbedding", "Optimizer",
    "SmartDecayAdam", "make_cached_host_mem_store_options", "make_cached_ssd_store_options",
    "make_column_options", "make_constant_initializer", "make_device_mem_store_options",
    "make_normal_initializer", "make_persistent_table_reader", "make_persistent_table_writer",
    "make_table", "make_table_options", "make_uniform_initializer",
]  # fmt: skip

facade(__name__)
