import itertools
import os
import struct
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest
from blobs import blob_detector, number_in, numbered, write_video, zero_some

import varifocal
from varifocal.inference import video

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
detector = blob_detector()


@contextmanager
def serving(content_type, chunks, length=None):
    """An address on this machine that answers with `chunks()`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            if length:
                self.send_header("Content-Length", length)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks():
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/camera"
        finally:
            server.shutdown()


def ip_camera(count, then=lambda: None):
    def chunks():
        for number in range(count):
            jpeg = cv2.imencode(".jpg", numbered(number)[..., ::-1])[1].tobytes()
            yield b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
            time.sleep(0.002)
        then()

    return serving("multipart/x-mixed-replace;boundary=frame", chunks)


def assert_numbered_rightly(results):
    np.testing.assert_allclose([number_in(found) for found in results], [found.frame for found in results], atol=1)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mp4v"), ("a.avi", "MJPG"), ("a.ts", "mp4v"), ("a.mkv", "MJPG")])
def test_a_file_gives_every_frame_that_is_due(tmp_path, name, codec):
    path = write_video(tmp_path / name, 20, codec)
    results = list(detector.stream(path, stride=3))
    assert [found.frame for found in results] == list(range(0, 20, 3))
    assert_numbered_rightly(results)
    assert [frame[48, 25].argmax() for frame in varifocal.Video(path, stride=10)] == [0, 0]


def test_reading_goes_on_past_damage_and_keeps_the_frame_numbers(tmp_path):
    path = zero_some(write_video(tmp_path / "a.mp4", 60))
    with pytest.warns(UserWarning, match=r"a\.mp4: \d of its 60 frames could not be read") as caught:
        results = list(detector.stream(path))
    assert f" {60 - len(results)} of" in str(caught[0].message) and results[-1].frame == 59
    assert_numbered_rightly(results[-10:])


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_file_that_is_cut_short_or_has_a_hole_says_so(tmp_path, name):
    whole = write_video(path := tmp_path / name, 60, "MJPG").read_bytes()
    with pytest.warns(UserWarning, match="damage"):
        assert 50 < len(list(varifocal.Video(zero_some(path)))) < 60
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.warns(UserWarning, match="of its 60 frames could not be read"):
        assert 25 < len(list(varifocal.Video(path))) < 35


def test_a_trimmed_file_is_not_taken_for_a_damaged_one(tmp_path):
    contents = bytearray(write_video(path := tmp_path / "a.mp4", 60).read_bytes())
    struct.pack_into(">I", contents, contents.rindex(b"elst") + 12, 4500)  # the milliseconds to show
    struct.pack_into(">I", contents, contents.rindex(b"mvhd") + 20, 4500)
    path.write_bytes(contents)
    assert len(list(varifocal.Video(path))) == 45


def test_a_video_shot_upright_is_turned(tmp_path):
    path = write_video(tmp_path / "phone.mp4", 1)
    level = struct.pack(">5i", 1 << 16, 0, 0, 0, 1 << 16)
    turned = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(turned.join(path.read_bytes().rsplit(level, 1)))  # the last matrix is the track's
    assert next(detector.stream(path)).image_size == (128, 192)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems have no such names")
def test_a_name_that_is_not_unicode(tmp_path):
    path = write_video(tmp_path / "a.mp4", 2).rename(tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    assert varifocal.predict(detector, path, out=tmp_path / "out", coco=True).images == 2


def test_a_slow_consumer_gets_a_live_sources_newest_frame():
    with ip_camera(120) as address:
        source = varifocal.Video(address)
        results = list(blob_detector(seconds=0.1).stream(source))
    assert source.is_live and len(results) < 60 and results[-1].frame == 119
    assert source.dropped == 120 - len(results)
    assert_numbered_rightly(results)


def test_a_file_at_an_address_drops_nothing(tmp_path):
    contents = write_video(tmp_path / "a.avi", 20, "MJPG").read_bytes()
    with serving("video/x-msvideo", lambda: [contents], len(contents)) as address:
        assert [found.frame for found in blob_detector(seconds=0.01).stream(address)] == list(range(20))


def test_a_stream_that_stalls_is_an_error_without_its_password(monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 0.5)
    done = threading.Event()
    with ip_camera(100, then=done.wait) as address:
        try:
            with pytest.raises(varifocal.DataError, match=r"^http://127\.0\.0\.1:\d+/camera: (no frame|cannot open)"):
                list(detector.stream(address.replace("//", "//me:secret@") + "?token=secret"))
        finally:
            done.set()


def test_a_camera_is_let_go_when_the_loop_ends(monkeypatch, tmp_path):
    capture = cv2.VideoCapture(str(write_video(tmp_path / "a.avi", 3, "MJPG")))

    class Camera:
        get = capture.get
        isOpened = capture.isOpened
        release = capture.release

        def grab(self):
            time.sleep(0.001)
            return True

        def retrieve(self):
            return True, numbered(7)[..., ::-1].copy()

    monkeypatch.setattr(cv2, "VideoCapture", {2: Camera()}.get)
    for found in detector.stream(2):
        assert number_in(found) == 7
        break
    assert not capture.isOpened()


def test_memory_does_not_grow_with_the_frames():
    results = detector.stream(numbered(number % 100) for number in itertools.count())
    tracemalloc.start()
    try:
        sizes = [tracemalloc.get_traced_memory()[0] for _ in itertools.islice(results, 0, 321, 80)]
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 3 * numbered(0).nbytes
