"""Networks as affine maps and squares only, and their ONNX files."""
