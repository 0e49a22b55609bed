"""The built-in server: ONNX Runtime inside the HTTP process, speaking TorchServe's API."""
