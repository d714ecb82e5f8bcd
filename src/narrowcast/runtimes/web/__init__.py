"""ONNX Runtime Web: WebAssembly, as a browser runs it, under Node."""
