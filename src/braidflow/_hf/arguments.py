"""Fit `TrainingArguments` to the run, and refuse the fields that cannot be honoured."""

from __future__ import annotations

import os
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from transformers import TrainingArguments

from braidflow._base.errors import UnsupportedError
from braidflow._base.source_lines import advise
from braidflow._tensor.comm import world

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")
_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
_RECOMPUTE = "activation_checkpointing alone recomputes activations"


def refuse_unsupported(args: TrainingArguments, data_size: int) -> None:
    """Raise if a field asks for something that would not happen."""
    if args.device.type not in _BACKENDS:
        raise UnsupportedError(f"braidflow does not run on {args.device.type}: set use_cpu=True")
    if refused := [
        f"{name}={getattr(value := getattr(args, name), 'value', value)!r} ({fix})"
        for name, is_refused, fix in _limits(args, data_size)
        if is_refused
    ]:
        raise UnsupportedError(f"braidflow's Trainer cannot honour {', or '.join(refused)}")


def _limits(args: Any, data_size: int) -> list[tuple[str, object, str]]:
    """List each field that has limits, whether its value is beyond them, and what to do."""
    has_peers = world.get_world_size() > 1
    offloads = (args.activation_checkpointing_kwargs or {}).get("offload")
    fuses = "torch_compile=True turns on braidflow's kernel fusion, which has no such choice"
    return [
        ("deepspeed", args.deepspeed_plugin, "pass zero=1, 2 or 3 to the Trainer"),
        ("fsdp", args.fsdp or os.getenv("ACCELERATE_USE_FSDP") == "true", "pass zero=3"),
        ("fsdp_config", args.fsdp_config, "pass zero=3 to the Trainer"),
        ("parallelism_config", args.parallelism_config, "pass mesh= to the Trainer"),
        ("optim", args.optim not in _OPTIMIZERS, f"choose from {', '.join(_OPTIMIZERS)}"),
        ("use_liger_kernel", args.use_liger_kernel, "torch_compile=True fuses kernels"),
        ("torch_compile_backend", args.torch_compile_backend not in (None, "inductor"), fuses),
        ("torch_compile_mode", args.torch_compile_mode not in (None, "default"), fuses),
        ("activation_checkpointing_kwargs", offloads, _RECOMPUTE),
        ("activation_offloading", getattr(args, "activation_offloading", False), _RECOMPUTE),
        ("debug", args.debug, "a compiled step runs no hook that reads values"),
        (
            "ddp_backend",
            args.ddp_backend not in (None, _BACKENDS[args.device.type]),
            "CPUs use gloo or shared memory, and GPUs use NCCL",
        ),
        ("ddp_bucket_cap_mb", args.ddp_bucket_cap_mb is not None, "the compiler sizes buckets"),
        (
            "ddp_broadcast_buffers",
            has_peers and args.ddp_broadcast_buffers is False,
            "the ranks share one value of each buffer",
        ),
        (
            "average_tokens_across_devices",
            data_size > 1 and not args.average_tokens_across_devices,
            "the loss is that of the whole batch",
        ),
        (
            "train_sampling_strategy",
            has_peers and args.train_sampling_strategy == "batch_rebalance",
            "all ranks pad to one length: use group_by_length",
        ),
        (
            "auto_find_batch_size",
            has_peers and args.auto_find_batch_size,
            "one rank cannot start again alone",
        ),
        (
            "enable_jit_checkpoint",
            has_peers and args.enable_jit_checkpoint,
            "the ranks would save at different steps: set save_steps",
        ),
        (
            "save_on_each_node",
            args.save_on_each_node and world.get_node_size() > 1,
            "each rank writes its shards to one folder, which the hosts must share",
        ),
    ]


def adopt(args: TrainingArguments) -> None:
    """Give the arguments this process's real rank, and no group to gather from.

    Accelerate's own state is shared by the process, and on a CPU it knows of other ranks only with
    `use_cpu`. So the arguments get a copy.
    """
    state = object.__new__(PartialState)
    vars(state).update(
        vars(args.distributed_state),
        distributed_type=DistributedType.NO,
        process_index=world.get_rank(),
        local_process_index=world.get_local_rank(),
    )
    if args.device.type == "cpu":  # Accelerate calls it "cpu:0", which on rank 1 is another's.
        state.device = args._setup_devices = torch.device("cpu")
    args.distributed_state = state
    if args.n_gpu > 1:
        advise(f"a process uses one GPU: start with `braidflow run --ranks {args.n_gpu}` for all")
        args._n_gpu = 1
    if args.ddp_timeout != TrainingArguments.ddp_timeout:
        os.environ[world.TIMEOUT_VARIABLE] = str(args.ddp_timeout)
