"""braidflow's ranks meet beside a default group that PyTorch has started."""

import contextlib
import os

import torch.distributed as dist
from rank_pool import RankPool

import braidflow as flow


def add_ones(path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", rank=int(os.environ["RANK"]), world_size=2)
    return flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0)).sum().item()


def test_a_group_that_met_through_a_file_serves_no_port(tmp_path):
    with contextlib.closing(RankPool(2)) as ranks:
        assert ranks(add_ones, tmp_path / "store") == [4, 4]
