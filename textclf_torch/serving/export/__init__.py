"""The ONNX export: tokenizers, a graph, the script that runs them, and a check of all three."""
