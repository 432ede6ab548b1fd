"""Run a script on real OneFlow 0.9, with what flowvision needs and it lacks on a CPU.

`nms` and `roi_align` are written from their definitions, so they also check braidflow's.
"""

import math
import runpy
import sys

import numpy as np

import oneflow as flow


def nms(boxes, scores, iou_threshold):
    boxes, kept = boxes.numpy(), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for i in np.argsort(-scores.numpy(), kind="stable"):
        sides = np.minimum(boxes[kept, 2:], boxes[i, 2:]) - np.maximum(
            boxes[kept, :2], boxes[i, :2]
        )
        shared = sides.clip(0).prod(1)
        if not (shared > iou_threshold * (areas[kept] + areas[i] - shared)).any():
            kept.append(i)
    return flow.tensor(np.array(kept, np.int64))


def roi_align(x, rois, spatial_scale, pooled_h, pooled_w, sampling_ratio, aligned):
    def weights(start, end, bins, size):
        """The share of each pixel of one axis in each bin."""
        extent = end - start if aligned else max(end - start, 1)
        samples = sampling_ratio if sampling_ratio > 0 else math.ceil(extent / bins)
        at = start + (np.arange(bins * samples)[:, None] + 0.5) * extent / (bins * samples)
        shares = (1 - abs(at.clip(0, size - 1) - np.arange(size))).clip(0)
        shares *= (at >= -1) & (at <= size)
        return shares.reshape(bins, samples, size).mean(1)

    _, channels, height, width = x.shape
    pooled = []
    for image, *corners in rois.numpy().astype(np.float64):
        left, top, right, bottom = np.array(corners) * spatial_scale - 0.5 * aligned
        both = np.kron(
            weights(top, bottom, pooled_h, height), weights(left, right, pooled_w, width)
        )
        pixels = x[int(image)].reshape(channels, height * width)
        pooled.append(flow.matmul(pixels, flow.tensor(both.T.astype(np.float32, order="C"))))
    shape = (len(pooled), channels, pooled_h, pooled_w)
    return flow.stack(pooled).reshape(shape) if pooled else flow.zeros(shape)


def trunc_(x):
    x.copy_(flow.tensor(np.trunc(x.numpy())))
    return x


if __name__ == "__main__":
    flow.nms, flow.roi_align = nms, roi_align
    flow.jit._script_if_tracing = flow.jit.unused = lambda function: function
    flow.jit.is_scripting = flow.jit.is_tracing = lambda: False
    flow.pi, flow.int16, np.bool = math.pi, flow.int32, bool
    flow.Tensor.topk = lambda x, k, dim=-1, *rest, **named: flow.topk(x, k, dim, *rest, **named)
    flow.Tensor.trunc_ = trunc_
    # OneFlow's own ignores the strides of a view.
    flow.Tensor.fill_ = lambda x, value: x.copy_(flow.zeros_like(x) + value)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
