"""Model sources and export: built-in models, ONNX import and the Hugging Face hub."""
