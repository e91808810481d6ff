"""A model outside this package: as an ONNX export, or behind an HTTP server."""
