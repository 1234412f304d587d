"""Engines compute a model's features and gradients. This package has the default one, `ort`."""
