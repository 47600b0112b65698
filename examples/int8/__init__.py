"""Running a quantised ONNX model on oprkit.

`reader` turns its nodes into layers, `fusion` merges those, `network` binds them to memory, and `comparison` holds them
to ONNX Runtime. `quantising` makes such a model.
"""
