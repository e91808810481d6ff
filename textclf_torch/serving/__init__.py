"""Deploy a model, either as an ONNX export or behind an HTTP server."""
