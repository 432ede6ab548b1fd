"""Record what flowvision's transforms, datasets, layers, losses and schedulers give."""

import colorsys
import io
import tempfile
from pathlib import Path

import fake_datasets
import numpy as np
from flowvision import data, datasets, layers, loss, ops, scheduler, utils
from flowvision import transforms as T
from flowvision.transforms import functional as TF
from flowvision_models import with_fixed_weights
from PIL import Image
from recording import leaves, noise, record

import oneflow as flow

PIXELS = np.random.RandomState(0).randint(0, 256, (21, 27, 3), np.uint8)
BILINEAR, BICUBIC, NEAREST = (T.InterpolationMode(m) for m in ("bilinear", "bicubic", "nearest"))
IMAGES = {
    "pil": lambda: Image.fromarray(PIXELS),
    "uint8": lambda: flow.tensor(PIXELS.transpose(2, 0, 1).copy()),
    "float": lambda: flow.tensor(PIXELS.transpose(2, 0, 1).astype(np.float32, order="C") / 255),
}
# The random ones have one choice, because the two libraries draw other numbers.
TRANSFORMS = {
    "Resize": T.Resize(15),  # To odd sides, so that no pixel lies halfway between two integers.
    "Resize-bicubic": T.Resize((30, 17), BICUBIC),
    "Resize-nearest": T.Resize((10, 40), NEAREST),
    "CenterCrop": T.CenterCrop((25, 12)),
    **{f"Pad-{m}": T.Pad((1, 2, 3, 4), 0, m) for m in ("constant", "edge", "reflect", "symmetric")},
    "RandomCrop": T.RandomCrop((23, 29), padding=1),
    "RandomResizedCrop": T.RandomResizedCrop(9, scale=(4, 4)),
    "RandomHorizontalFlip": T.RandomHorizontalFlip(1),
    "RandomVerticalFlip": T.RandomVerticalFlip(1),
    "RandomApply": T.RandomApply([T.RandomChoice([T.RandomOrder([T.CenterCrop(5)])])], 1),
    "RandomAffine": T.RandomAffine((20, 20), None, (1.25, 1.25), (5, 5), BILINEAR),
    "RandomRotation": T.RandomRotation((33, 33), expand=True, fill=1),
    "RandomGrayscale": T.RandomGrayscale(1),
    "Grayscale": T.Grayscale(),
    "TenCrop": T.TenCrop(8),
    "GaussianBlur": T.GaussianBlur(5, 1.5),
    **{
        name: T.ColorJitter(**{name: (1.25, 1.25)})
        for name in ("brightness", "contrast", "saturation")
    },
    "hue": T.ColorJitter(hue=(0.25, 0.25)),
}
CONVERSIONS = {
    "ToTensor": ("pil", T.Compose([T.ToTensor(), T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))])),
    "ToTensor-array": ("pil", lambda image: T.ToTensor()(np.array(image))),
    **{
        f"ToTensor-{mode}": ("pil", lambda image, mode=mode: T.ToTensor()(image.convert(mode)))
        for mode in ("1", "L", "I", "F", "RGBA")
    },
    "PILToTensor": ("pil", T.PILToTensor()),
    "Solarization": ("pil", T.Solarization(1)),
    "ToPILImage-float": ("float", T.ToPILImage()),
    "ToPILImage-uint8": ("uint8", T.ToPILImage()),
    "Normalize-inplace": ("float", T.Normalize(0.5, 0.25, inplace=True)),
    "ConvertImageDtype-float": ("uint8", T.ConvertImageDtype(flow.float32)),
    "ConvertImageDtype-uint8": ("float", T.ConvertImageDtype(flow.uint8)),
    "ConvertImageDtype-int32": ("uint8", T.ConvertImageDtype(flow.int32)),
    "RandomErasing": ("float", data.RandomErasing(1, device="cpu")),
    "create_transform": ("pil", data.create_transform(16)),
    "RandAugment": ("pil", data.rand_augment_transform("rand-m9-n4", {})),
    "AutoAugment": ("pil", data.auto_augment_transform("original", {})),
    "AugMix": (
        "pil",
        T.Compose([T.CenterCrop(9), data.augment_and_mix_transform("augmix-m5", {})]),
    ),
}


def transform(kind, function):
    results = leaves(function(IMAGES[kind]()))
    return {path: np.array(x) if isinstance(x, Image.Image) else x for path, x in results.items()}


def negative_hue():
    """OneFlow's `%` keeps the sign, and so turns these pixels black. Python is the reference."""
    colours = [colorsys.rgb_to_hsv(*pixel) for pixel in PIXELS.reshape(-1, 3) / 255]
    turned = [colorsys.hsv_to_rgb((h - 0.25) % 1, s, v) for h, s, v in colours]
    found = TF.adjust_hue(IMAGES["float"](), -0.25).flatten(1)
    return {"found": found, "expected": np.float32(turned).T}


def load(name, workers):
    """Return every batch of a dataset that was written for this call."""
    with tempfile.TemporaryDirectory() as root:
        fake_datasets.write(getattr(datasets, name), Path(root), 10)
        dataset = getattr(datasets, name)(root, transform=T.ToTensor())
        return [*flow.utils.data.DataLoader(dataset, 4, num_workers=workers)]


def fake_data():
    dataset = datasets.FakeData(3, (3, 8, 8), transform=T.ToTensor())
    return [(tuple(image.shape), bool((image == dataset[0][0]).all())) for image, _ in dataset]


def differentiate(function, *shapes):
    """Return the results of `function` on noise, and the gradients of its inputs."""
    if isinstance(function, flow.nn.Module):
        with_fixed_weights(function)
    inputs = [noise(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    outputs = [*leaves(function(*inputs)).values()]
    sum((output * output).sum() for output in outputs).backward()
    return {"outputs": outputs, "gradients": [x.grad for x in inputs]}


def boxes(count, seed=0):
    corners = noise(count, 2, seed=seed).sigmoid() * 20
    return flow.cat([corners, corners + noise(count, 2, seed=seed + 1).sigmoid() * 20], 1)


def pyramid(x, y):
    network = layers.FeaturePyramidNetwork([32, 32], 4, layers.LastLevelMaxPool())
    maps = with_fixed_weights(network)({"a": x, "b": y})
    pool = layers.MultiScaleRoIAlign(["a", "b"], 3, 2, canonical_scale=16, canonical_level=3)
    return maps, pool(maps, [boxes(5), boxes(3, 2)], [(32, 32)] * 2)


def layer_cases():
    maps, rows, labels = (2, 32, 8, 8), (6, 5), flow.tensor([0, 4, 2, 2, 1, 3])
    names = "SEModule CbamModule NonLocalAttn BAMModule GlobalContext EcaModule GCTModule"
    for name in [*names.split(), "CoordAttModule", "ConvMlp", "FrozenBatchNorm2d", "LayerNorm2d"]:
        yield name, getattr(layers, name)(32).eval(), maps
    yield "ConvBnAct", layers.ConvBnAct(32, 4, kernel_size=3), maps
    yield "Conv2dSame", layers.Conv2dSame(32, 4, 3, stride=2), maps
    yield "Dynamic_conv2d", layers.Dynamic_conv2d(32, 4, 3), maps
    yield "PatchEmbed", layers.PatchEmbed(8, 4, 32, 6), maps
    yield "Mlp", layers.Mlp(8), maps
    yield "GluMlp", layers.GluMlp(8), maps
    yield "hard_swish", layers.hard_swish(False), maps
    attention = with_fixed_weights(layers.SR_Attention(16, 2, sr_ratio=2))
    yield "SR_Attention", lambda x: attention(x, 4, 4), (2, 16, 16)
    yield "pyramid", pyramid, maps, (2, 32, 4, 4)
    regions = [boxes(4), boxes(2, 5)]
    yield "roi_align", lambda x: layers.roi_align(x, regions, (2, 3), 0.25), maps
    yield "roi_align-aligned", lambda x: layers.roi_align(x, regions, 3, 0.5, 2, True), maps
    yield "smoothed_loss", lambda x: loss.LabelSmoothingCrossEntropy()(x, labels), rows
    yield "soft_loss", lambda x, y: loss.SoftTargetCrossEntropy()(x, y.softmax(1)), rows, rows
    yield "focal_loss", lambda x: layers.sigmoid_focal_loss(x, (noise(*rows) > 1).float()), rows
    yield "giou_loss", lambda x: layers.generalized_box_iou_loss(boxes(6) + x, boxes(6, 3)), (6, 4)


def kept_share(layer):
    """A random layer keeps the mean, and zeroes a share that is rounded here to a quarter."""
    result = layer(flow.ones(2000, 1, 6, 6)).numpy()
    return round(float(result.mean()) * 4), round(float((result == 0).mean()) * 4)


def clipped(mode):
    layer = with_fixed_weights(flow.nn.Conv2d(3, 4, 3))
    layer(noise(2, 3, 5, 5)).sum().backward()
    utils.dispatch_clip_grad([*layer.parameters()], 0.1, mode)
    return [parameter.grad for parameter in layer.parameters()]


def averaged():
    model = with_fixed_weights(layers.ConvBn(3, 4, kernel_size=3))
    average = utils.ModelEmaV2(model, 0.5)
    for seed in range(4):
        model(noise(2, 3, 5, 5, seed=seed))
        average.update(model)
    return average.module.state_dict()


def saved_grid():
    utils.save_image(noise(5, 3, 4, 4), file := io.BytesIO(), 3, normalize=True, format="png")
    return np.array(Image.open(file))


def mixed(mode, **options):
    mixup = data.Mixup(mode=mode, num_classes=5, **options)
    return mixup(noise(4, 3, 8, 8), flow.tensor([0, 4, 2, 1]))


def scheduled(name, *arguments):
    weight = flow.nn.Parameter(flow.ones(1))
    optimizer = flow.optim.SGD([weight], lr=0.1)
    schedule = getattr(scheduler, f"{name}LRScheduler")(optimizer, *arguments, warmup_t=2)
    for epoch in range(8):
        schedule.step(epoch)
        (weight * weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    schedule.load_state_dict(schedule.state_dict())
    return weight


def other_cases():
    for name in ("box_iou", "generalized_box_iou", "complete_box_iou", "distance_box_iou"):
        yield name, getattr(ops, name), boxes(5), boxes(3, 2)
    yield "nms", ops.nms, boxes(40), noise(40), 0.3
    yield "batched_nms", ops.batched_nms, boxes(40), noise(40), flow.arange(40) % 3, 0.3
    yield "remove_small_boxes", ops.remove_small_boxes, boxes(20), 8
    yield "clip_boxes_to_image", ops.clip_boxes_to_image, boxes(5), (15, 20)
    yield "box_convert", ops.box_convert, boxes(5), "xyxy", "cxcywh"
    yield "masks_to_boxes", ops.masks_to_boxes, noise(3, 9, 9) > 1.5
    yield "draw_bounding_boxes", utils.draw_bounding_boxes, IMAGES["uint8"](), boxes(2), None, "red"
    yield "accuracy", utils.accuracy, noise(20, 5), flow.arange(20) % 5, (1, 3)
    yield "DropPath", kept_share, layers.DropPath(0.25)
    yield "StochasticDepth", kept_share, layers.StochasticDepth(0.25, "row")
    yield "DropBlock", kept_share, layers.DropBlock(3, 0.25)
    yield "ModelEmaV2", averaged
    yield "save_image", saved_grid
    for mode in ("norm", "value", "agc"):
        yield f"clip-{mode}", clipped, mode
    for mode in ("batch", "pair", "elem"):
        yield f"mixup-{mode}", mixed, mode
        yield f"cutmix-{mode}", lambda mode=mode: mixed(mode, mixup_alpha=0, cutmix_alpha=1)
    for name in ("Cosine", "Poly", "Tanh"):
        yield name, scheduled, name, 6
    yield "Linear", scheduled, "Linear", 6, 0.1
    yield "Step", scheduled, "Step", 3, 0.5
    yield "MultiStep", scheduled, "MultiStep", [3, 5], 0.5


if __name__ == "__main__":
    for name, function in TRANSFORMS.items():
        for kind in IMAGES:
            if (name, kind) != ("RandomAffine", "pil"):  # flowvision lacks that function.
                record("transforms", f"{name}-{kind}", transform, kind, function)
    record("transforms", "negative-hue", negative_hue)
    for name, arguments in CONVERSIONS.items():
        record("transforms", name, transform, *arguments)
    for name, *arguments in layer_cases():
        record("layers", name, differentiate, *arguments)
    for name, *arguments in other_cases():
        record("layers", name, *arguments)
    for name in ("MNIST", "FashionMNIST", "CIFAR10", "CIFAR100", "ImageFolder"):
        record("datasets", name, load, name, 0)
    record("datasets", "MNIST-workers", load, "MNIST", 2)
    record("datasets", "FakeData", fake_data)
