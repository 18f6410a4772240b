"""A small DETR-like detector, written outside the package: queries, Hungarian matching, Varifocal Loss and no NMS.

As in RT-DETR (Zhao et al., 2024), the first queries are the best cells of the feature map, which learns much faster
than fixed ones do.

    python examples/detr.py my-dataset detr-run
"""

import sys
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou, generalized_box_iou

import varifocal
from varifocal.assign import Truth
from varifocal.losses import giou_loss, prior_bias, varifocal_loss
from varifocal.models import FPN, Backbone, ClassLayer, DetectionModel, Predictions

STRIDE = 8
FIRST_SIDE = 32  # of an untrained box, in pixels
BOX_WEIGHT = 2


class Stage(NamedTuple):
    logits: Tensor  # [B, K, C]
    boxes: Tensor  # [B, K, 4], xyxy in pixels


class Head(nn.Module):
    """Scores each query, and moves its box."""

    def __init__(self, width, num_classes):
        super().__init__()
        self.classify = nn.Linear(width, num_classes)
        self.regress = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4))
        nn.init.constant_(self.classify.bias, prior_bias())
        nn.init.zeros_(self.regress[-1].weight)
        nn.init.zeros_(self.regress[-1].bias)

    def forward(self, queries, boxes):
        centres, sizes = box_convert(boxes, "xyxy", "cxcywh").split(2, -1)
        shifts, log_scales = self.regress(queries).float().split(2, -1)
        moved = torch.cat([centres + shifts * sizes, sizes * log_scales.exp()], -1)
        return Stage(self.classify(queries).float(), box_convert(moved, "cxcywh", "xyxy"))


class Detr(DetectionModel):
    nms = None  # each object is matched to one query

    def __init__(self, num_classes, pretrained=False, backbone="resnet18", width=64, depth=2, queries=100):
        super().__init__()
        self.num_queries = queries
        self.backbone = Backbone(backbone, pretrained=pretrained)
        self.mean = self.backbone.mean
        self.std = self.backbone.std
        self.neck = FPN(self.backbone.channels, width, levels=1, norm=True)
        self.norm = nn.LayerNorm(width)
        self.position = nn.Linear(4, width)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, 4, 2 * width, dropout=0, batch_first=True) for _ in range(depth)
        )
        self.heads = nn.ModuleList(Head(width, num_classes) for _ in range(depth + 1))

    def forward(self, images) -> list[Stage]:
        """What every cell proposes, and then what each decoder layer makes of the best proposals."""
        (features,) = self.neck(self.backbone(images))
        cells = self.norm(features.flatten(2).mT)
        anchors = square_anchors(features)
        proposals = self.heads[0](cells, anchors)
        memory = cells + self.embed(anchors)

        count = torch.sym_min(self.num_queries, cells.shape[1])
        best = proposals.logits.amax(2).topk(count).indices[..., None]
        queries = cells.gather(1, best.expand(-1, -1, cells.shape[2]))
        boxes = proposals.boxes.gather(1, best.expand(-1, -1, 4)).detach()
        stages = [proposals]
        for layer, head in zip(self.layers, self.heads[1:]):
            queries = layer(queries + self.embed(boxes), memory)
            stages.append(head(queries, boxes))
            boxes = stages[-1].boxes.detach()
        return stages

    def embed(self, boxes):
        return self.position(boxes / FIRST_SIDE).sin()

    def loss(self, images, targets: Truth):
        class_loss = 0
        box_loss = 0
        for stage in self(images):
            for image, (logits, boxes) in enumerate(zip(*stage)):
                true_boxes = targets.boxes[targets.images == image]
                labels = targets.labels[targets.images == image]
                queries, objects = hungarian_match(logits, boxes, true_boxes, labels)
                ious = box_iou(boxes[queries].detach(), true_boxes[objects]).diagonal()
                scores = torch.zeros_like(logits)
                scores[queries, labels[objects]] = ious.nan_to_num()
                class_loss += varifocal_loss(logits, scores, reduction="sum")
                box_loss += giou_loss(boxes[queries], true_boxes[objects], reduction="sum")
        num_objects = max(len(targets.boxes), 1)
        return {"class": class_loss / num_objects, "box": BOX_WEIGHT * box_loss / num_objects}

    def detect(self, images, min_score, top_k):
        logits, boxes = self(images)[-1]
        scores, labels = logits.sigmoid().max(2)
        return Predictions(boxes, scores, labels)

    # The rest is optional.

    def class_layers(self):
        return [ClassLayer(head.classify) for head in self.heads]

    def freeze(self, *, trained):
        super().freeze(trained=trained)
        self.backbone.freeze(trained=trained)

    def recipe(self, facts):
        return {"optimizer": "muon", "backbone_rate": 0.04, "clip": 1.0}


def square_anchors(features):
    """[H * W, 4]: a square on each cell."""
    ys = torch.arange(features.shape[2], device=features.device)
    xs = torch.arange(features.shape[3], device=features.device)
    centres = (torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1) + 0.5) * STRIDE
    return torch.cat([centres - FIRST_SIDE / 2, centres + FIRST_SIDE / 2], 1)


@torch.no_grad()
def hungarian_match(logits, boxes, true_boxes, labels):
    """The indices of queries and of objects, paired one to one at the least total cost."""
    cost = -logits[:, labels].sigmoid() - BOX_WEIGHT * generalized_box_iou(boxes, true_boxes)
    queries, objects = linear_sum_assignment(cost.nan_to_num().cpu())
    return torch.as_tensor(queries), torch.as_tensor(objects)


varifocal.register_model("detr", Detr)

if __name__ == "__main__":
    data, out = sys.argv[1:]
    varifocal.train(data, out=out, model="detr", minutes=5)
    detector = varifocal.load(out)  # any program can, once it has registered "detr"
    print(f"AP {100 * varifocal.evaluate(detector, data)['AP']:.1f}")
    varifocal.export(detector, out=f"{out}/model.onnx")
