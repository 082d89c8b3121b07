"""ONNX files. Their weights are never needed, and never read from other files."""
