"""Running a network on a batch, through to boxes after NMS."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from varifocal import kernels, ops
from varifocal.devices import upload
from varifocal.inference.detector import Detector
from varifocal.inference.folding import folded
from varifocal.inference.metadata import (
    CANDIDATES_PER_OBJECT,
    DEFAULT_THRESHOLD,
    VOTER_IOU,
    VOTER_SCORE,
    ModelMetadata,
    PostprocessConfig,
    Preprocessing,
)
from varifocal.inference.pipeline import Found
from varifocal.inference.preprocessing import Prepared, padded_shape, to_batch
from varifocal.models.contract import DetectionModel, Predictions, check_is_model, evaluating

CPU_BATCH_PIXELS = 700_000
GPU_BATCH_PIXELS = 8_000_000


class Candidates(NamedTuple):
    """One image's, before NMS."""

    boxes: ndarray
    scores: ndarray
    labels: ndarray
    ious: ndarray | None = None


class TorchRunner:
    """It predicts with a faster copy of the network. Once the caller holds the network too, it runs the network
    itself, as nothing could tell it when a copy had gone stale."""

    def __init__(self, network: DetectionModel, *, is_shared: bool = False) -> None:
        self.network = network
        self.is_shared = is_shared

    def share(self) -> DetectionModel:
        """The network, for a caller who may change it."""
        self.is_shared = True
        vars(self).pop("fast", None)
        return self.network

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def batch_pixels(self) -> int:
        return CPU_BATCH_PIXELS if self.device.type == "cpu" else GPU_BATCH_PIXELS

    @cached_property
    def fast(self) -> DetectionModel:
        with torch.inference_mode(False):
            return folded(self.network)

    def images(self, batch: Sequence[Prepared], metadata: ModelMetadata) -> Tensor:
        pixels = [image.pixels for image in batch]
        if self.device.type == "cpu":
            images = torch.from_numpy(to_batch(pixels, metadata.preprocessing))
        else:
            images = _normalised_on(self.device, pixels, metadata.preprocessing)
        return images.to(next(self.network.parameters()).dtype)

    def detect(self, images: Tensor, min_score: float, top_k: int) -> Predictions:
        if not self.is_shared:
            with torch.inference_mode():
                return self.fast.detect(images, min_score, top_k)
        # What a network caches under inference mode could not be trained with afterwards.
        with torch.no_grad(), evaluating(self.network):
            return self.network.detect(images, min_score, top_k)

    def __call__(self, batch: Sequence[Prepared], metadata: ModelMetadata, threshold: float) -> list[Found]:
        return self._run(batch, metadata, threshold, metadata.postprocess.per_level)

    def _run(self, batch: Sequence[Prepared], metadata: ModelMetadata, threshold: float, top_k: int) -> list[Found]:
        settings = metadata.postprocess
        min_score = settings.lowest_useful_score(threshold)
        predictions = self.detect(self.images(batch, metadata), min_score, top_k)
        most_candidates = CANDIDATES_PER_OBJECT * settings.max_detections
        results = []
        for image, candidates in zip(batch, per_image(predictions, batch, settings, min_score)):
            _, found = suppress(candidates, settings)
            if found[2].max(initial=0) >= len(metadata.classes):
                raise ValueError(
                    f"the network gave the label {found[2].max()}, but there are {len(metadata.classes)} classes"
                )
            if top_k < most_candidates and _is_crowded(candidates.scores, found[1], threshold, top_k):
                (found,) = self._run([image], metadata, threshold, most_candidates)
            results.append(found)
        return results


def _normalised_on(device: torch.device, images: Sequence[ndarray], settings: Preprocessing) -> Tensor:
    """What `to_batch` gives. The pixels travel as they are, and uint8 is a quarter of the bytes."""
    height, width = np.max([padded_shape(image) for image in images], axis=0).tolist()
    mean, std = upload(torch.tensor([settings.mean, settings.std], dtype=torch.float32), device)
    batch = mean.expand(len(images), height, width, 3).contiguous()  # so that the padding becomes 0
    for padded, image in zip(batch, images):
        pixels = torch.from_numpy(np.require(image, requirements=["C", "W"]))
        padded[: image.shape[0], : image.shape[1]] = upload(pixels, device)
    return batch.sub_(mean).div_(std).permute(0, 3, 1, 2)


def _is_crowded(candidate_scores: ndarray, kept_scores: ndarray, threshold: float, top_k: int) -> bool:
    """Whether the limit on candidates may have hidden some objects."""
    confident = max(threshold, DEFAULT_THRESHOLD)
    objects = np.count_nonzero(kept_scores >= confident)
    return bool(objects * CANDIDATES_PER_OBJECT >= top_k or np.count_nonzero(candidate_scores >= confident) >= top_k)


def per_image(
    predictions: Predictions, batch: Sequence[Prepared], settings: PostprocessConfig, min_score: float
) -> list[Candidates]:
    """Each image's candidates that score over `min_score`, on the CPU and clipped to the image."""
    _check_shapes(predictions, len(batch))
    all_boxes = predictions.boxes.float().numpy(force=True)
    all_scores = predictions.scores.float().numpy(force=True)
    all_labels = predictions.labels.long().numpy(force=True)
    results = []
    for index, image in enumerate(batch):
        boxes = all_boxes[index].clip(0, np.array(image.resized * 2, np.float32))
        keep = all_scores[index] > min_score
        if settings.drop_empty:
            keep &= (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        candidates = Candidates(boxes[keep], all_scores[index, keep], all_labels[index, keep])
        if predictions.ious is not None:
            candidates = candidates._replace(ious=predictions.ious[index].float().numpy(force=True)[keep])
        results.append(candidates)
    return results


def _check_shapes(predictions: Predictions, batch_size: int) -> None:
    if not isinstance(predictions, Predictions):
        raise TypeError(f"detect must return varifocal.models.Predictions, not {type(predictions).__name__}")
    shapes = [tuple(tensor.shape) for tensor in predictions[:3]]
    rows = batch_size, predictions.scores.shape[-1]
    if shapes != [(*rows, 4), rows, rows]:
        raise ValueError(f"detect must return boxes [B, K, 4], scores [B, K] and labels [B, K], not {shapes}")


def suppress(candidates: Candidates, settings: PostprocessConfig) -> tuple[ndarray, Found]:
    """The indices kept, and the detections that they become."""
    kept, scores = _nms(candidates, settings)
    boxes = candidates.boxes[kept]
    if settings.vote:
        kernel = kernels.load("nms", "numba")
        boxes = kernel.voted(candidates.boxes, candidates.scores, candidates.labels, kept, VOTER_IOU, VOTER_SCORE)
    return kept, (boxes, scores, candidates.labels[kept])


def _nms(candidates: Candidates, settings: PostprocessConfig) -> tuple[ndarray, ndarray]:
    """The indices kept and their final scores, highest first."""
    limit = settings.max_detections
    if settings.method == "none":
        best = np.argsort(-candidates.scores, kind="stable")[:limit]
        return best, candidates.scores[best]

    boxes = torch.from_numpy(candidates.boxes)
    scores = torch.from_numpy(candidates.scores)
    labels = torch.from_numpy(candidates.labels)
    if settings.method == "soft":
        kept, scores = ops.soft_nms(boxes, scores, labels, min_score=settings.min_score, max_detections=limit)
    elif settings.method == "iou-guided" and candidates.ious is not None:
        ious = torch.from_numpy(candidates.ious)
        kept, scores = ops.iou_guided_nms(boxes, scores, ious, settings.iou, labels, max_detections=limit)
    else:
        kept = ops.batched_nms(boxes, scores, labels, settings.iou, max_detections=limit)
        scores = scores[kept]
    return kept.numpy(), scores.numpy()


def torch_runner_of(detector: Detector) -> TorchRunner:
    """For our own code, which only reads the network. `Detector.network` would give up the faster copy."""
    if not isinstance(detector.runner, TorchRunner):
        raise ValueError("this needs the model.safetensors; an ONNX file can only predict and be evaluated")
    return detector.runner


def default_metadata(network: DetectionModel, classes: Sequence[str], size: int) -> ModelMetadata:
    """With the normalisation and the NMS that the network asks for."""
    mean: Any = tuple(map(float, network.mean))
    std: Any = tuple(map(float, network.std))
    postprocess = PostprocessConfig(network.nms or "none", network.nms_iou, network.min_score, vote=network.vote)
    return ModelMetadata(list(classes), list(range(1, len(classes) + 1)), Preprocessing(size, mean, std), postprocess)


def from_network(network: DetectionModel, classes: Sequence[str], size: int) -> Detector:
    """For `Detector.from_network`."""
    check_is_model(network)
    if isinstance(classes, str) or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"classes must be a list of names, not {classes!r}")
    if not classes or len(set(classes)) < len(classes):
        raise ValueError(f"classes needs at least one name, and no name twice, not {classes!r}")
    if network.architecture and network.architecture.num_classes != len(classes):
        raise ValueError(f"the network has {network.architecture.num_classes} classes, but {len(classes)} are named")
    return Detector(TorchRunner(network, is_shared=True), default_metadata(network, classes, size))
