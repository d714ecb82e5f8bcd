"""A case as an ONNX model, whose inputs and outputs are named by their tensor ids."""
