"""Exports pretrained classifiers from timm as ONNX files, for `benchmarks.train_defaults`.

    python benchmarks/timm_exports.py OUTPUT_DIRECTORY [SOURCE...]

A source is a name for `timm.create_model`, such as hf-hub:timm/NAME or local-dir:PATH.
Requires timm and onnx, but not opl. Each file takes pixels from 0 to 1 and has a batch of 1. Its
BatchNorm layers are folded into the convolutions, as Ultralytics and most other exporters do.
"""

import sys
from pathlib import Path

import timm
import torch

_MODEL_NAMES = ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k", "mobilenetv2_100.ra_in1k")
_SIDE_PIXELS = 128


class NormalisedClassifier(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.network = timm.create_model(source, pretrained=True)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.network.pretrained_cfg[key])[:, None, None])

    def forward(self, pixels):
        return self.network((pixels - self.mean) / self.std).softmax(dim=1)


def main():
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    example = torch.zeros(1, 3, _SIDE_PIXELS, _SIDE_PIXELS)
    for source in sys.argv[2:] or [f"hf-hub:timm/{name}" for name in _MODEL_NAMES]:
        classifier = NormalisedClassifier(source).eval()
        path = output_directory / f"{classifier.network.pretrained_cfg['architecture']}.onnx"
        torch.onnx.export(classifier, (example,), path, external_data=False)


if __name__ == "__main__":
    main()
