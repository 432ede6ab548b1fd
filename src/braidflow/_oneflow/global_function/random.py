"""`flow.random`: the draws of a global function."""

from braidflow._oneflow.global_function.data import coin_flip

__all__ = ["CoinFlip", "coin_flip"]

CoinFlip = coin_flip
