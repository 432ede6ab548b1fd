"""PyTorch's layers train and infer in a graph as they do eagerly."""

import pytest
import torch
from devices import on_every_device, stand_in_lacks
from graph_helpers import assert_runs_like_pytorch, squared
from torch import nn
from training import assert_trains_like_pytorch

pytestmark = on_every_device

SEQUENCE, IMAGE = (3, 5, 4), (3, 4, 6, 6)


def after_convolution(*layers):
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), *layers)


def after_linear(*layers):
    return nn.Sequential(nn.Linear(4, 4), *layers)


LAYERS = {
    "rnn": (lambda: nn.RNN(4, 3, nonlinearity="relu"), SEQUENCE),
    "lstm": (lambda: nn.LSTM(4, 3, 2, bidirectional=True, dropout=0.2), SEQUENCE),
    "gru": (lambda: nn.GRU(4, 3, batch_first=True), SEQUENCE),
    "lstm cell": (lambda: nn.LSTMCell(4, 3), (5, 4)),
    "transformer": (lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True), SEQUENCE, SEQUENCE),
    "attention": (lambda: nn.MultiheadAttention(4, 2), SEQUENCE, SEQUENCE, SEQUENCE),
    "bilinear": (lambda: nn.Bilinear(4, 4, 2), (5, 4), (5, 4)),
    "batch norm": (lambda: after_convolution(nn.BatchNorm2d(4), nn.ReLU(inplace=True)), IMAGE),
    "instance norm": (
        lambda: after_convolution(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
        IMAGE,
    ),
    "other norms": (
        lambda: after_convolution(
            nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.RMSNorm(6), nn.LocalResponseNorm(2)
        ),
        IMAGE,
    ),
    "pooling": (
        lambda: after_convolution(nn.MaxPool2d(2, 1), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(3)),
        IMAGE,
    ),
    "resizing": (
        lambda: after_convolution(
            nn.ConvTranspose2d(4, 4, 2, groups=2),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.PixelShuffle(2),
            nn.ReflectionPad2d(1),
            nn.Unfold(2),
        ),
        IMAGE,
    ),
    "dropouts": (
        lambda: after_convolution(nn.Dropout2d(), nn.AlphaDropout(), nn.Dropout(inplace=True)),
        IMAGE,
    ),
    "activations": (
        lambda: after_linear(
            nn.PReLU(), nn.SiLU(True), nn.Mish(), nn.Hardswish(), nn.LogSigmoid(), nn.GLU()
        ),
        SEQUENCE,
    ),
    "rrelu": (lambda: after_linear(nn.RReLU()), SEQUENCE),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    make, *shapes = LAYERS[name]
    model, batches = make(), [[torch.randn(shape) for shape in shapes] for _ in range(2)]
    assert_trains_like_pytorch(model, squared, batches)
    assert_runs_like_pytorch(model.eval(), batches)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Embedding(7, 4, padding_idx=0),
        lambda: nn.Embedding(7, 4, max_norm=1.0),
        lambda: nn.EmbeddingBag(7, 4),
    ],
)
def test_embeddings(make):
    assert_trains_like_pytorch(make(), squared, torch.randint(7, (2, 1, 5, 3)))


def test_a_transformer_with_masks():
    def loss_of(model, x, padding):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        return model(x, x, tgt_mask=mask, tgt_is_causal=True, src_key_padding_mask=padding)[0, 0, 0]

    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    model = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)
    assert_trains_like_pytorch(model, loss_of, [(torch.randn(SEQUENCE), padding)] * 2)


def test_channels_last():
    model = after_convolution(nn.BatchNorm2d(4), nn.Flatten()).to(memory_format=torch.channels_last)
    batch = torch.randn(IMAGE).to(memory_format=torch.channels_last)
    assert_trains_like_pytorch(model, squared, [(batch,)] * 2)


@stand_in_lacks("sparse tensors")
def test_a_sparse_gradient_is_refused():
    with pytest.raises(RuntimeError, match="sparse=False"):
        assert_trains_like_pytorch(
            nn.Embedding(7, 4, sparse=True),
            squared,
            torch.randint(7, (1, 1, 5)),
            lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        )
