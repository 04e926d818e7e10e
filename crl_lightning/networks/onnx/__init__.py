"""Encoders as ONNX graphs. Their libraries are imported only when one is made."""
