"""From file to boxes, one image at a time, beside torchvision's FCOS on ResNet-18 at the same size.

python benchmarks/prediction.py MODEL.safetensors MODEL.onnx FOLDER_OF_IMAGES
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from timing import describe, heading, race, ratio, row
from torchvision.models.detection import FCOS
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms.functional import to_tensor

import varifocal

if __name__ == "__main__":
    describe("cpu")
    detector = varifocal.load(sys.argv[1], device="cpu")
    exported = varifocal.load(sys.argv[2])
    paths = sorted(Path(sys.argv[3]).glob("*.jpg"))[:20]
    size = detector.metadata.preprocessing.long_side
    pyramid = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **pyramid)
    fcos = FCOS(backbone, len(detector.classes), min_size=size, max_size=size).eval()

    @torch.inference_mode()
    def torchvision_predict(path):
        return fcos([to_tensor(Image.open(path).convert("RGB"))])

    contenders = {"torchvision FCOS": torchvision_predict, "ours": detector.predict, "ours, exported": exported.predict}
    times = race([lambda f=f: [f(path) for path in paths] for f in contenders.values()], "cpu", seconds=10)
    heading(f"File to boxes at size {size}", "Model", "ms an image", "Ratio")
    for name, milliseconds in zip(contenders, times):
        row(name, milliseconds / len(paths), ratio(times[0], milliseconds))
