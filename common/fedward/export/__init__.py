"""A finished model for other software: one ONNX file."""
