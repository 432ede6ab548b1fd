"""Run saved models in this process, and export them to ONNX."""

from braidflow._base.namespaces import facade
from braidflow._tools.serving.onnx import export_onnx
from braidflow._tools.serving.session import InferenceSession, ModelVersionPolicy, SessionOption

__all__ = ["InferenceSession", "ModelVersionPolicy", "SessionOption", "export_onnx"]

facade(__name__)
