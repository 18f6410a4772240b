"""A detector without a network, whose right answers are known: it finds patches of red, green and blue."""

import time

import cv2
import numpy as np

from varifocal import Detector
from varifocal.inference.metadata import ModelMetadata, PostprocessConfig, Preprocessing

CLASSES = ["red", "green", "blue"]
SIZE = 192, 128


class BlobRunner:
    """A patch's score is its brightness. A yellow one is both red and green."""

    batch_pixels = 200_000
    seconds = 0

    def __call__(self, batch, metadata, threshold):
        time.sleep(self.seconds)
        return [self.find(image.pixels, metadata.postprocess.max_detections, threshold) for image in batch]

    def find(self, pixels, limit, threshold):
        rows = []
        for label in range(3):
            _, _, patches, _ = cv2.connectedComponentsWithStats((pixels[..., label] > 45).astype(np.uint8))
            for x, y, width, height, area in patches[1:]:
                score = pixels[y + height // 2, x + width // 2, label] / 255
                if area >= 16 and score >= threshold:
                    rows.append([score, label, x, y, x + width, y + height])
        rows = np.array(sorted(rows, reverse=True)[:limit], np.float32).reshape(-1, 6)
        return rows[:, 2:], rows[:, 0], rows[:, 1].astype(np.int64)


def blob_detector(classes=CLASSES, levels=None, **runner_attributes):
    runner = BlobRunner()
    vars(runner).update(runner_attributes)
    preprocessing = Preprocessing(SIZE[0], (0, 0, 0), (1, 1, 1), levels=levels)
    metadata = ModelMetadata(list(classes), [1, 2, 3], preprocessing, PostprocessConfig("greedy", 0.6, 0.02))
    return Detector(runner, metadata)


def scene(*patches, size=SIZE):
    """Each patch is a box and its colour."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for (left, top, right, bottom), colour in patches:
        pixels[top:bottom, left:right] = colour
    return pixels


def three():
    return scene(((16, 16, 48, 48), (255, 0, 0)), ((64, 32, 96, 96), (0, 204, 0)), ((128, 64, 176, 112), (0, 0, 102)))


def crowd(brightness=255):
    """160 red patches."""
    corners = [(x, y) for x in range(0, 192, 12) for y in range(0, 120, 12)]
    return scene(*(((x, y, x + 6, y + 6), (brightness, 0, 0)) for x, y in corners))


def numbered(number):
    """A frame whose patch begins `number` pixels from the left."""
    return scene(((number, 32, number + 32, 64), (255, 0, 0)))


def number_in(found):
    """Compression blurs the edges by a pixel or two."""
    box = found.boxes[found.labels == 0][0]
    return (box[0] + box[2]) / 2 - 16


def write_video(path, frames=30, codec="mp4v", rate=10):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, SIZE)
    noise = np.random.default_rng(0)
    for number in range(frames):  # the noise gives each frame about as many bytes
        writer.write(numbered(number)[..., ::-1] | noise.integers(0, 16, (SIZE[1], SIZE[0], 3), np.uint8))
    writer.release()
    return path


def zero_some(path):
    contents = bytearray(path.read_bytes())
    start = len(contents) // 3
    length = len(contents) // 15
    contents[start : start + length] = bytes(length)
    path.write_bytes(contents)
    return path
