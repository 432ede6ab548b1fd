"""`flow.quantization` in global functions."""

import numpy as np

import braidflow as flow

tp = flow.typing


def train_and_predict():
    def rounded(x):
        observer = flow.quantization.moving_average_min_max_observer
        found = observer(x, 4, momentum=0.5, name="input")
        observer(x * 2), observer(x * 4)  # Each has its own variables.
        return flow.quantization.fake_quantization(x, *found, 4)

    @flow.global_function(type="train")
    def train(x: tp.Numpy.Placeholder((2, 2))) -> tp.Numpy:
        weight = flow.get_variable("weight", (1,), initializer=flow.ones_initializer())
        found = flow.quantization.min_max_observer(weight, 8, "affine")
        y = rounded(x) * flow.quantization.fake_quantization(weight, *found, 8, "affine")
        rates = flow.optimizer.PiecewiseConstantScheduler([], [0.5])
        flow.optimizer.SGD(rates, momentum=0).minimize(flow.math.reduce_sum(y))
        return y

    @flow.global_function()
    def predict(x: tp.Numpy.Placeholder((2, 2))) -> tp.Numpy:
        return rounded(x)

    x = np.float32([[1.2, -2.7], [-4.4, 7]])
    np.testing.assert_allclose(train(x), [[1, -3], [-4, 7]], rtol=1e-6)
    np.testing.assert_allclose(train(3 * x), [[2, -4], [-7, 7]], rtol=1e-6)
    for _ in range(2):
        np.testing.assert_allclose(predict(10 * x), [[12, -16], [-16, 14]], rtol=1e-6)
    variables = flow.get_all_variables().items()
    largest = [value.numpy().item() for name, value in variables if name.endswith("moving_max")]
    np.testing.assert_allclose(sorted(largest), [0, 0, 14, 15.4, 30.8], rtol=1e-6)


def test_training_updates_the_averages_that_prediction_reads(on_two_devices):
    on_two_devices(train_and_predict)
