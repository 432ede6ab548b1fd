"""Record what the smallest model of each of flowvision's families computes, on fixed weights."""

import functools
import math
import zlib

import flowvision
import numpy as np
from recording import IS_PEER, leaves, noise, record

import oneflow as flow

# By the side of the image. Most of those at 224 take no other.
CLASSIFIERS = {
    32: "vgg11 convmixer_768_32_relu",
    64: """alexnet convnext_tiny_224 densenet121 efficientnet_b0 genet_small ghostnet
        googlenet hrnet_w18_small mnasnet0_5 mobilenet_v2 mobilenet_v3_small mobilevit_xx_small
        poolformer_s12 regnet_y_400mf res2net50_48w_2s resnest50 resnet18 rexnetv1_1_0
        rexnet_lite_1_0 shufflenet_v2_x0_5 squeezenet1_1 van_tiny fast_neural_style
        fcn_resnet50_coco deeplabv3_mobilenet_v3_large_coco lraspp_mobilenet_v3_large_coco""",
    112: "iresnet50",
    224: """cait_S24_224 crossformer_tiny_patch4_group7_224 cswin_tiny_224 dla46_c
        deit_small_patch16_LS_224 deit_tiny_distilled_patch16_224 fan_tiny_12_p16_224
        gmlp_ti16_224 levit_128s mlp_mixer_s32_224 pvt_tiny regionvit_tiny_224 resmlp_12_224
        se_resnet50 swin_tiny_patch4_window7_224 uniformer_small vit_tiny_patch16_224""",
    299: "inception_v3",
}
SMALL_IMAGES = {"min_size": 64, "max_size": 96}
FEW_BOXES = {"score_thresh": 0.0, "detections_per_img": 5, "topk_candidates": 20}
FEW_REGIONS = {
    "rpn_post_nms_top_n_train": 8,
    "rpn_post_nms_top_n_test": 8,
    "rpn_batch_size_per_image": 100_000,  # All anchors, so that no random choice is left.
    "box_score_thresh": 0.0,
    "box_detections_per_img": 5,
}
DETECTORS = {
    "fasterrcnn_mobilenet_v3_large_320_fpn": SMALL_IMAGES | FEW_REGIONS,
    "maskrcnn_resnet50_fpn": SMALL_IMAGES | FEW_REGIONS,
    "fcos_resnet50_fpn": SMALL_IMAGES | FEW_BOXES,
    "retinanet_resnet50_fpn": SMALL_IMAGES | FEW_BOXES,
    "ssd300_vgg16": FEW_BOXES,
    "ssdlite320_mobilenet_v3_large": FEW_BOXES,
}
# These have a batch norm with one value from each image. Of two values it gives -1 and 1, so that
# its gradient is mostly rounding error.
IMAGES = {"levit_128s": 4, "iresnet50": 4, "inception_v3": 2}


def with_fixed_weights(model):
    """Overwrite the parameters with values that depend only on their names and shapes."""
    with flow.no_grad():
        for name, parameter in model.named_parameters():
            shape = tuple(parameter.shape)
            values = noise(*shape, seed=zlib.crc32(name.encode()))
            if len(shape) > 1 and math.prod(shape[1:]) > 1:
                values = values / math.sqrt(math.prod(shape[1:]))
            else:
                values = values / 10 + name.endswith("weight")
            parameter.copy_(values)
    return model


@functools.lru_cache(maxsize=1)
def built(name):
    """Return the model, and the size, mean and deviation of each parameter as it was made."""
    options = {"num_classes": 4, **DETECTORS[name]} if name in DETECTORS else {}
    if name in DETECTORS or name.endswith("_coco"):
        options["pretrained_backbone"] = False
    model = flowvision.models.ModelCreator.create_model(name, **options)
    samples = [parameter.numpy().ravel()[:10_000] for parameter in model.parameters()]
    moments = np.array([(len(sample), sample.mean(), sample.std()) for sample in samples])
    return with_fixed_weights(model), moments


def score(outputs):
    return sum((output * noise(*output.shape, seed=1)).mean() for output in outputs)


def gradient_norms(model, loss):
    model.zero_grad()
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return np.array([0 if grad is None else np.linalg.norm(grad.numpy()) for grad in gradients])


def classify(name, images):
    """Without dropout, whose draws differ between the two libraries."""
    model, moments = built(name)
    outputs = [*leaves(model.eval()(images)).values()]
    return {
        "names": [*model.state_dict()],
        "initial": moments,
        "outputs": outputs,
        "gradients": gradient_norms(model, score(outputs)),
    }


class Step(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=1.0))

    def build(self, images):
        loss = squares(self.model(images))
        loss.backward()
        return loss


def squares(outputs):
    return sum((output * output).mean() for output in leaves(outputs).values())


def train(name, images):
    """One step in training mode, eagerly and then in a graph, from the same seed."""
    model = built(name)[0].train()
    flow.manual_seed(0)
    loss = squares(model(images))
    eager = {"loss": loss, "gradients": np.float32(gradient_norms(model, loss))}
    before = [parameter.numpy().copy() for parameter in model.parameters()]
    flow.manual_seed(0)
    loss = Step(model)(images)
    moves = [old - new.numpy() for old, new in zip(before, model.parameters(), strict=True)]
    graph = {"loss": loss, "gradients": np.array([np.linalg.norm(move) for move in moves])}
    return {"found": graph, "expected": eager}


def scenes(count):
    """Return images of several sizes, and the objects in them."""
    images = [noise(3, 64, 96 - 16 * i, seed=i).sigmoid() for i in range(count)]
    boxes = flow.tensor([[4.0, 6.0, 40.0, 37.0], [21.0, 10.0, 75.0, 59.0]])
    masks = [(image[:2] > 0.5).to(flow.uint8) for image in images]
    return images, [{"boxes": boxes, "labels": flow.tensor([1, 3]), "masks": m} for m in masks]


def detect(name):
    with flow.no_grad():
        return built(name)[0].eval()(scenes(1)[0])


def train_detector(name):
    model, moments = built(name)
    model.train()
    for module in model.modules():
        if isinstance(module, flow.nn.BatchNorm2d):
            module.eval()  # The statistics of so few values would magnify rounding errors.
    losses = model(*scenes(1 if name.startswith("ssd300") else 2))
    gradients = gradient_norms(model, sum(losses.values()))
    return {"initial": moments, "losses": losses, "gradients": gradients}


if __name__ == "__main__":
    for detector in DETECTORS:
        record("detectors", f"{detector}-detect", detect, detector)
        record("detectors", f"{detector}-train", train_detector, detector)
    for side, names in CLASSIFIERS.items():
        for family in names.split():
            batch = noise(IMAGES.get(family, 2 if side <= 64 else 1), 3, side, side)
            record("models", family, classify, family, batch[:1])
            if not IS_PEER:
                record("graphs", family, train, family, batch)
