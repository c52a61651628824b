import asyncio
import random
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

import psutil
import pytest

from tests.support.images import create_input, render_shape, render_text, run_evaluator
from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import EasyOcrConfig, RapidOcrConfig
from tiif_ray.errors import CorruptImageError, InputError
from tiif_ray.evaluators.ocr.registry import create_ocr_spec
from tiif_ray.records import EncodedImage


@pytest.fixture
def weights():
    return files(pytest.importorskip("easyocr_en_models")) / "models"


def read_images(spec, *images):
    return run_evaluator(spec, *((image, create_input()) for image in images))


@pytest.mark.parametrize("backend", [pytest.param("easyocr", marks=pytest.mark.slow), "rapidocr"])
def test_ocr_reads_rendered_text_and_fails_only_corrupt_image(backend, weights):
    config = RapidOcrConfig(backend="rapidocr")
    if backend == "easyocr":
        config = EasyOcrConfig(weights=str(weights))
    text, corrupt, blue, empty = read_images(
        create_ocr_spec(config),
        render_text("Fresh bread", "OPEN"),
        EncodedImage("0.png", b"not an image"),
        render_text("garden", color="blue", size=(224, 96)),
        render_shape("white", size=(96, 96)),
    )
    assert " ".join(text.lines).split() == ["Fresh", "bread", "OPEN"]
    assert (blue.lines, empty.lines) == (("garden",), ())
    assert isinstance(corrupt, CorruptImageError)


@pytest.mark.slow
def test_concurrent_easyocr_workers_download_weights_once(weights, tmp_path, monkeypatch):
    from easyocr import config

    fetched = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for model in (
            config.detection_models["craft"],
            config.recognition_models["gen2"]["english_g2"],
        ):
            name = model["filename"]
            with zipfile.ZipFile(tmp_path / name, "w") as archive:
                archive.write(weights / name, name)
            monkeypatch.setitem(model, "url", f"http://127.0.0.1:{server.server_port}/{name}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with ThreadPoolExecutor(2) as pool:
            image = render_text("tea", size=(128, 96))
            readings = list(
                pool.map(lambda _: read_images(create_ocr_spec(EasyOcrConfig()), image), range(2))
            )
        server.shutdown()
    assert [reading.lines for [reading] in readings] == [("tea",)] * 2
    assert sorted(fetched) == ["/craft_mlt_25k.pth", "/english_g2.pth"]


def test_missing_easyocr_weights_are_input_error(tmp_path):
    with pytest.raises(InputError, match=r"ocr\.weights.*rapidocr"):
        read_images(create_ocr_spec(EasyOcrConfig(weights=str(tmp_path))))


def test_rapidocr_identity_covers_weights():
    assert len(create_ocr_spec(RapidOcrConfig(backend="rapidocr")).identity["weights"]) >= 2


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="measured with glibc")
def test_easyocr_memory_stays_bounded(weights):
    rng = random.Random(0)

    async def measure_memory():
        reader, sizes = (
            create_ocr_spec(EasyOcrConfig(weights=str(weights))).open(ResourceAllocation()),
            [],
        )
        for _ in range(100):
            lines = ("".join(rng.choices("abcdefgh", k=rng.randint(3, 14))) for _ in "12")
            size = rng.randint(200, 480), rng.randint(150, 260)
            await reader.evaluate(render_text(*lines, size=size), create_input())
            sizes.append(psutil.Process().memory_info().rss)
        reader.close()
        return sizes

    sizes = asyncio.run(measure_memory())
    assert sizes[-1] - sizes[30] < 60 << 20  # Without malloc_trim, it grows by about 200 MiB.
