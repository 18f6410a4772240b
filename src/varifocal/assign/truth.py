"""The targets of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from varifocal.devices import upload


class Truth(NamedTuple):
    """The objects of a whole batch, image after image."""

    boxes: Tensor  # [M, 4]
    labels: Tensor  # [M]
    images: Tensor  # [M], the index of each object's image in the batch
    padded_sizes: Tensor  # [B, 2], the (x, y) at which each image ends and the batch's padding begins
    crowds: Tensor  # [K, 4], regions that are neither object nor background
    crowd_images: Tensor  # [K]

    @classmethod
    def of(
        cls,
        boxes: Sequence[Tensor],
        labels: Sequence[Tensor],
        *,
        padded_sizes: Tensor | None = None,
        crowds: Sequence[Tensor] | None = None,
    ) -> Truth:
        """Join one `[n, 4]` tensor of `xyxy` boxes and one `[n]` tensor of labels per image."""
        box_shapes = [tuple(image_boxes.shape) for image_boxes in boxes]
        if not box_shapes or box_shapes != [(*image_labels.shape, 4) for image_labels in labels]:
            raise ValueError("each image needs boxes of shape [n, 4] and labels of shape [n]")
        if crowds is not None and len(crowds) != len(boxes):
            raise ValueError(f"crowds needs one tensor for each of the {len(boxes)} images, not {len(crowds)}")

        all_boxes, images = _concat(boxes)
        all_labels = torch.cat(list(labels))
        _require(all_boxes[:, 2:] > all_boxes[:, :2], "boxes must be (x1, y1, x2, y2), with x2 > x1 and y2 > y1")
        _require(all_labels == all_labels.long(), "labels must be whole numbers")
        if padded_sizes is None:
            padded_sizes = all_boxes.new_full((len(boxes), 2), torch.inf)
        if crowds is None:
            crowds = [all_boxes[:0]]
        return cls(all_boxes, all_labels.long(), images, padded_sizes, *_concat(crowds))

    @property
    def batch_size(self) -> int:
        return len(self.padded_sizes)

    def check_labels(self, num_classes: int) -> None:
        """Labels that count from 1 would silently turn the last class into background."""
        in_range = (self.labels >= 0) & (self.labels < num_classes)
        _require(in_range, f"labels must be from 0 to {num_classes - 1}, as the model has {num_classes} classes")

    def to(self, device: torch.device | str) -> Truth:
        return Truth(*(upload(tensor, torch.device(device)) for tensor in self))


def _concat(per_image: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """All the boxes, and the index of each one's image."""
    images = [torch.full((len(boxes),), index, device=boxes.device) for index, boxes in enumerate(per_image)]
    return torch.cat(list(per_image)).float(), torch.cat(images)


def _require(condition: Tensor, message: str) -> None:
    if not condition.is_cpu:  # the host should not wait for the device
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)
