"""Stands in for `petastorm.reader`, which needs a PyArrow too old for NumPy 2.

Shards take the row groups in turn. The data is generated in a random order, and is not shuffled.
"""

import collections
import itertools

from pyarrow import parquet


class make_batch_reader:
    def __init__(self, urls, *, num_epochs, shard_count, cur_shard, **shuffling_and_workers):
        files = [parquet.ParquetFile(url.removeprefix("file://")) for url in urls]
        groups = [file.read_row_group(n) for file in files for n in range(file.num_row_groups)]
        batch = collections.namedtuple("Batch", groups[0].column_names)
        own = [batch(*(c.to_numpy() for c in g.columns)) for g in groups[cur_shard::shard_count]]
        self._batches = itertools.cycle(own) if num_epochs is None else iter(own * num_epochs)

    def __iter__(self):
        return self._batches

    def stop(self):
        self._batches = iter(())

    join = stop
