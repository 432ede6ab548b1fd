"""Train LeNet on handwritten digits, in OneFlow's `global_function` style.

    python examples/lenet_digits.py
    braidflow run --ranks 2 examples/lenet_digits.py

The images come with scikit-learn. They are from "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import numpy as np
from sklearn.datasets import load_digits

import braidflow as flow
from braidflow import typing as tp

BATCH, HELD_OUT, EPOCHS, RATE = 75, 297, 10, 0.05


def digits():
    """Return (images, labels) to train on, and the same to test on."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images = (data.images[order, None] / 16).astype(np.float32)
    labels = data.target[order].astype(np.int32)
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def batches(images, labels, epochs=EPOCHS):
    rng = np.random.default_rng(1)
    for _ in range(epochs):
        for rows in rng.permutation(len(labels)).reshape(-1, BATCH):
            yield images[rows], labels[rows]


def lenet(images):
    start = flow.variance_scaling_initializer(2, "fan_in", "random_normal")
    shared = {"activation": flow.nn.relu, "kernel_initializer": start}
    x = flow.layers.conv2d(images, 16, 3, padding="SAME", name="conv1", **shared)
    x = flow.nn.max_pool2d(x, ksize=2, strides=2, padding="VALID")
    x = flow.layers.conv2d(x, 32, 3, padding="SAME", name="conv2", **shared)
    x = flow.nn.max_pool2d(x, ksize=2, strides=2, padding="VALID")
    x = flow.layers.dense(flow.flatten(x, 1), 64, name="dense1", **shared)
    return flow.layers.dense(x, 10, kernel_initializer=start, name="dense2")


def define_functions():
    """Return the train and the predict function, which share their variables by name."""
    flow.manual_seed(0)
    config = flow.FunctionConfig()
    everyone = f"0:0-{flow.env.get_world_size() - 1}"
    config.default_placement_scope(flow.scope.placement("cpu", everyone))

    @flow.global_function("train", config)
    def train(
        images: tp.Numpy.Placeholder((BATCH, 1, 8, 8)),
        labels: tp.Numpy.Placeholder((BATCH,), dtype=flow.int32),
    ) -> tp.Numpy:
        loss = flow.nn.sparse_softmax_cross_entropy_with_logits(labels, lenet(images))
        schedule = flow.optimizer.PiecewiseConstantScheduler([], [RATE])
        flow.optimizer.SGD(schedule, momentum=0.9).minimize(loss)
        return flow.math.reduce_mean(loss)

    @flow.global_function("predict", config)
    def predict(images: tp.Numpy.Placeholder((HELD_OUT, 1, 8, 8))) -> tp.Numpy:
        return lenet(images)

    return train, predict


def main():
    """Train, and return the accuracy on the held-out images."""
    training, (images, labels) = digits()
    train, predict = define_functions()
    for step, batch in enumerate(batches(*training)):
        loss = train(*batch)
        if step % 40 == 0 and flow.env.get_rank() == 0:
            print(f"step {step:3}  loss {loss[0]:.4f}")
    accuracy = np.mean(predict(images).argmax(1) == labels)
    if flow.env.get_rank() == 0:
        print(f"accuracy on {HELD_OUT} held-out images: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
