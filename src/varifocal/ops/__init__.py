"""Detection operators: the star convolution and non-maximum suppression."""

from varifocal.ops.star import StarConv2d, star_conv2d, star_conv2d_at
from varifocal.ops.suppression import batched_nms, iou_guided_nms, nms, soft_nms

__all__ = ["StarConv2d", "batched_nms", "iou_guided_nms", "nms", "soft_nms", "star_conv2d", "star_conv2d_at"]
