"""The `ort-training` engine, which differentiates with onnxruntime-training."""
