"""What prediction costs besides decoding and the network, and whether its memory is flat over a long video.

python benchmarks/overhead.py MODEL FOLDER_OF_JPEGS  (on Linux)
"""

import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import cv2
from timing import describe, heading, row

import varifocal
from varifocal.inference import preprocessing

FRAMES = 10_000


def stopwatch(owner, name):
    """The seconds of each later call of `owner.name`."""
    function = getattr(owner, name)
    seconds = []

    def timed(*arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(owner, name, timed)
    return seconds


def time_parts(detector, photos):
    """Median milliseconds, from a JPEG's bytes to `to_dicts`. An exported graph has NMS inside the network."""
    detector.predict(photos[0])
    decoding = stopwatch(preprocessing, "read_image")
    if hasattr(detector.runner, "session"):
        network = stopwatch(detector.runner.session, "run")
    else:
        network = stopwatch(detector.runner, "detect")
    laps = []
    for photo in photos * 10:
        decoding.clear()
        network.clear()
        start = time.perf_counter()
        detector.predict(photo).to_dicts()
        whole = time.perf_counter() - start
        laps.append((sum(decoding), sum(network), whole - sum(decoding) - sum(network)))
    return [1000 * median(part) for part in zip(*laps)]


def megabytes_over_a_video(detector, photos):
    """After the first tenth of a video, and at its end."""
    frames = [cv2.resize(cv2.imread(photo), (192, 128)) for photo in photos]
    with tempfile.TemporaryDirectory() as folder:
        writer = cv2.VideoWriter(f"{folder}/long.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (192, 128))
        for number in range(FRAMES):
            writer.write(frames[number % len(frames)])
        writer.release()
        results = detector.stream(f"{folder}/long.mp4")
        return [resident_megabytes() for found in results if found.frame + 1 in (FRAMES // 10, FRAMES)]


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() // 2**20


if __name__ == "__main__":
    describe("cpu")
    paths = sorted(Path(sys.argv[2]).glob("*.jpg"))[:20]
    early, late = megabytes_over_a_video(varifocal.load(sys.argv[1], device="cpu"), paths)
    parts = time_parts(varifocal.load(sys.argv[1], device="cpu"), [path.read_bytes() for path in paths])
    heading("From JPEG bytes to to_dicts, in ms", "Decoding", "Network", "All else", "Its share")
    row(*parts, f"{parts[-1] / sum(parts):.0%}")
    print(f"\nMemory: {early} MB after {FRAMES // 10:,} frames, and {late} MB after {FRAMES:,}.")
