"""`scripts/test --fused`: every graph, here and on the pools' ranks, has kernel fusion on."""

import os

VARIABLE = "TEST_FUSED_TIER"


def apply():
    if not os.environ.get(VARIABLE):
        return
    from braidflow.graph.config import GraphConfig
    from braidflow.runtime.fusion import inductor

    plain = GraphConfig.__init__

    def fused(config):
        plain(config)
        config.enable_kernel_fusion(True)

    GraphConfig.__init__ = fused
    inductor.warn_once = refuse_to_fall_back


def refuse_to_fall_back(problem, error=None):
    raise AssertionError(problem) from error
