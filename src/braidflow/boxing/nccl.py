"""OneFlow's NCCL tuning switches, which are accepted and have no effect."""

from braidflow.boxing._switches import amount, flag

allow_fuse_all_gather = flag("allow_fuse_all_gather")
allow_fuse_all_reduce = flag("allow_fuse_all_reduce")
allow_fuse_broadcast = flag("allow_fuse_broadcast")
allow_fuse_mixed_ops = flag("allow_fuse_mixed_ops")
allow_fuse_reduce = flag("allow_fuse_reduce")
allow_fuse_reduce_scatter = flag("allow_fuse_reduce_scatter")
disable_group_boxing_by_dst_parallel = flag("disable_group_boxing_by_dst_parallel")
enable_all_to_all = flag("enable_all_to_all")
enable_use_buffer_to_fuse_all_reduce = flag("enable_use_buffer_to_fuse_all_reduce")
enable_use_compute_stream = flag("enable_use_compute_stream")
set_fusion_max_ops_num = amount("set_fusion_max_ops_num")
set_fusion_threshold_mbytes = amount("set_fusion_threshold_mbytes")
set_stream_num = amount("set_stream_num")
