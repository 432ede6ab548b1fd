"""Run saved models in this process, and export them to ONNX."""

from braidflow.serving._onnx import export_onnx
from braidflow.serving._session import InferenceSession, ModelVersionPolicy, SessionOption

__all__ = ["InferenceSession", "ModelVersionPolicy", "SessionOption", "export_onnx"]
