"""Graph passes that convert an exported ONNX file to a trunk and a head."""
