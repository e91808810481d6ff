"""Export a model as a folder that ONNX Runtime and the tokenizers library can run.

`folder.py` is the entry point. `graph.py`, `terms.py` and `encoder.py` build the ONNX graphs with
`builder.py`, and `vocabulary.py` writes the tokenizers that feed those graphs. `predict.py` is
copied into the folder, and `check.py` runs it to compare the export with the model.
"""
