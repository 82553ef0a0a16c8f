"""The ONNX Runtime and CUDA back ends."""
