"""Hugging Face's `Trainer`, with its step compiled for any layout."""

from braidflow._base.extras import require_extra
from braidflow._base.namespaces import facade

require_extra("hf", "braidflow.hf")

from braidflow._hf.trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer"]

facade(__name__)
