"""Varifocal Loss in torchvision's RetinaNet, in a plain training loop.

python examples/torchvision_retinanet.py
"""

import torch
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from varifocal import boxes, losses


def use_varifocal_loss(model):
    """Replace the classification loss, so that each anchor's score learns the IoU of its box."""

    def compute_loss(targets, outputs, anchors, matches):
        logits = outputs["cls_logits"]
        deltas = outputs["bbox_regression"].detach()
        labels = torch.full(logits.shape[:2], logits.shape[2], device=logits.device)  # all background
        quality = torch.zeros(logits.shape[:2], device=logits.device)
        for image, (target, matched) in enumerate(zip(targets, matches)):
            labels[image, matched == model.proposal_matcher.BETWEEN_THRESHOLDS] = losses.IGNORE
            positive = matched >= 0
            predicted = model.box_coder.decode_single(deltas[image, positive].float(), anchors[image][positive].float())
            labels[image, positive] = target["labels"][matched[positive]]
            quality[image, positive] = boxes.iou(predicted, target["boxes"][matched[positive]])
        return {
            "classification": losses.varifocal_loss(logits, labels, quality=quality, reduction="positives"),
            "bbox_regression": model.head.regression_head.compute_loss(targets, outputs, anchors, matches),
        }

    model.head.compute_loss = compute_loss


if __name__ == "__main__":
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=None, trainable_layers=5)
    model = RetinaNet(backbone, num_classes=2, min_size=64, max_size=64)
    use_varifocal_loss(model)

    image = torch.zeros(3, 64, 64)
    image[0, 12:44, 20:52] = 1  # one red square, in place of your data loader
    target = {"boxes": torch.tensor([[20.0, 12, 52, 44]]), "labels": torch.tensor([1])}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in range(15):
        terms = model([image, image], [target, target])
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()
        print(f"step {step}: class loss {terms['classification']:.3f}, box loss {terms['bbox_regression']:.3f}")
