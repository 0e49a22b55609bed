"""Every way of calling convserve, on small and large inputs, and the engine beside the limit of its core.

python -m benchmarks.interfaces
"""

import base64
import io
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import soundfile
from PIL import Image, ImageOps

import convserve
from convserve.engines.onnx import OnnxEngine
from convserve.predictor import Predictor

from .servers import CORES, PORTS, post, started, wrk
from .workloads import SOUND_RATE, STORE, clips, digits, models, payloads, photo, print_table, signals, spread

LENET_MULTIPLY_ADDS = 24 * 24 * 25 * 20 + 8 * 8 * 25 * 20 * 50 + 800 * 500 + 500 * 10
ANY_TYPE = {"Content-Type": "application/octet-stream"}


def saved(image, format="PNG", **options) -> bytes:
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def recorded(clip, format: str, rate: int = SOUND_RATE) -> bytes:
    soundfile.write(stream := io.BytesIO(), clip, rate, format=format)
    return stream.getvalue()


def as_json(value) -> bytes:
    return json.dumps(value).encode()


def multipart(files) -> bytes:
    part = b'--x1x\r\nContent-Disposition: form-data; name="data"; filename="a.png"\r\n\r\n%s\r\n'
    return b"".join(part % file for file in files) + b"--x1x--\r\n"


def v2_binary(batches):
    described = {"name": "input", "datatype": "FP32", "shape": batches[0].shape}
    inputs = [described | {"parameters": {"binary_data_size": batches[0].size * 4}}]
    head = as_json({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return [head + batch.astype("<f4").tobytes() for batch in batches], {"Inference-Header-Content-Length": len(head)}


def calls():
    """A title, the path, distinct bodies, and any headers."""
    pixels, rows = digits()[::4], signals(1000, seed=3)[0]
    pngs, pages = list(map(saved, pixels)), [ImageOps.invert(Image.fromarray(digit)) for digit in pixels[::25]]
    texts = [base64.b64encode(png).decode() for png in pngs]
    yield "PNG", "predictions/lenet", pngs[::9], {}
    yield "JPEG, 28x28", "predictions/lenet", [saved(digit, "JPEG") for digit in pixels[::9]], {}
    yield "PNG, multipart", "predictions/lenet", [multipart([png]) for png in pngs[::9]], {}
    yield "PNG, base64", "predictions/lenet", [as_json({"data": text}) for text in texts[::9]], {}
    yield "PNG, V1", "v1/models/lenet:predict", [as_json({"instances": [{"b64": text}]}) for text in texts[::9]], {}
    yield "Pixels, JSON", "predictions/lenet", [as_json(digit.tolist()) for digit in pixels[::9]], {}
    yield "Pixels, V2 binary", "v2/models/lenet/infer", *v2_binary([digit[None, None] / 255 for digit in pixels[::9]])
    yield "Signal, V1", "v1/models/small:predict", [as_json({"instances": [row.tolist()]}) for row in rows[:99]], {}
    yield "Signal, V2 binary", "v2/models/small/infer", *v2_binary([row[None, None] for row in rows[:99]])
    yield "Signal, CSV", "predictions/small", [",".join(map(str, row)).encode() for row in rows[:99]], {}
    yield "PNG, with details", "predictions/lenet?details=true", pngs[::9], {}
    sounds = clips(9, seed=3)[0]
    for format in ("WAV", "FLAC"):
        yield f"A second of sound, {format}", "predictions/sound", [recorded(clip, format) for clip in sounds], {}
    stereo = [recorded(np.repeat(clip, 6).reshape(-1, 2), "WAV", 3 * SOUND_RATE) for clip in sounds]
    yield "The same, WAV in stereo at 48 kHz", "predictions/sound", stereo, {}
    yield "Handwriting, 28x28", "predictions/handwriting", pngs[::9], {}
    yield "Handwriting, 280x280", "predictions/handwriting", [saved(page.resize((280, 280))) for page in pages], {}
    large = [saved(page.resize((3000, 4000)).convert("RGB"), "JPEG") for page in pages[::10]]
    yield "Handwriting, 12 megapixels", "predictions/handwriting", large, {}
    yield (
        "Photo, 12 megapixels",
        "predictions/photos",
        [saved(photo(seed), "JPEG", quality=90) for seed in range(4)],
        {},
    )
    yield "1,000 PNGs, multipart", "predictions/lenet", [multipart(pngs[:1000])], {}
    yield "1,000 images, V2 binary", "v2/models/lenet/infer", *v2_binary([np.array(pixels[:1000])[:, None] / 255])
    yield "1,000 signals, JSON", "predictions/small", [as_json(rows.tolist())], {}
    yield "1,000 signals, CSV", "predictions/small", ["\n".join(",".join(map(str, row)) for row in rows).encode()], {}
    yield "An explanation, PNG", "explanations/lenet", pngs[::9], {}


def serve(port: int) -> list:
    return ["-m", "convserve", "serve", "--store", STORE, "--port", port, "--device", "cpu"]


def over_http(home: Path) -> None:
    port, rows = next(PORTS), []
    with started(serve(port), home):
        for title, path, bodies, headers in calls():
            folder, url = Path(tempfile.mkdtemp(dir=home)), f"http://127.0.0.1:{port}/{path}"
            for index, body in enumerate(bodies):
                (folder / str(index)).write_bytes(body)
            post(url, bodies[0], ANY_TYPE | headers, patience=10)
            lone = wrk(url, folder, ANY_TYPE | headers, 1, 1)["median_ms"]
            busy = wrk(url, folder, ANY_TYPE | headers, 64 if lone < 3 else 4, 2)["per_second"]
            rows.append([title, f"{busy:,.0f}", f"{lone:.2f}"])
    print_table("The built-in server on one core", ["Request", "Requests/s", "Median ms, 1 client"], rows)


def with_more_workers(home: Path) -> None:
    rows = []
    for count in [count for count in (1, 2, 4, 8) if count < len(CORES) or count == 2]:
        port = next(PORTS)
        url = f"http://127.0.0.1:{port}/predictions/lenet"
        with started(serve(port), home, CORES[:count]):
            post(url, (payloads("lenet") / "0").read_bytes(), ANY_TYPE)
            time.sleep(1)  # for the last worker
            rows.append([count, f"{wrk(url, payloads('lenet'), ANY_TYPE, 64 * count, 3)['per_second']:,.0f}"])
    print_table(f"LeNet, PNG; wrk has the last of {len(CORES)} cores", ["Cores and workers", "Requests/s"], rows)


def seconds(call, times: int) -> list[float]:
    found = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        found.append(time.perf_counter() - start)
    return found


def starting(home: Path) -> None:
    (home / "one").mkdir()
    (home / "one/lenet").symlink_to(STORE / "lenet")
    file, waits = payloads("lenet") / "0", []
    for _ in range(5):
        port, start = next(PORTS), time.perf_counter()
        url = f"http://127.0.0.1:{port}/predictions/lenet"
        with started([*serve(port)[:4], home / "one", *serve(port)[5:]], home) as family:
            post(url, file.read_bytes(), ANY_TYPE)
            waits.append(time.perf_counter() - start)
            wrk(url, payloads("lenet"), ANY_TYPE, 64, 1)
            memory = [member.memory_info().rss / 1e6 for member in family()]
    rows = [["`serve` to its first answer, on one core, s", spread(waits, 2)]]
    rows += [["Its worker under load, MB", f"{max(memory):.0f}"], ["Its supervisor, MB", f"{memory[0]:.0f}"]]
    for title, command in [
        ("`--help`", ["--help"]),
        ("`predict`, one file", ["predict", "lenet", file, "--store", STORE]),
    ]:
        run = partial(subprocess.run, [sys.executable, "-m", "convserve", *command], check=True, capture_output=True)
        rows.append([f"{title}, s", spread(seconds(run, 5), 2)])
    print_table("Start-up and memory, with LeNet", ["What", "Figure"], rows)


def from_python() -> None:
    pixels, rows = np.array(digits()[:1000]), signals(1000)[0]
    lenet, small = (convserve.load(name, STORE, device="cpu") for name in ("lenet", "small"))
    inputs = {
        "A PNG's bytes": (lenet, saved(pixels[0])),
        "A PNG's path": (lenet, payloads("lenet") / "0"),
        "1,000 images in an array": (lenet, pixels),
        "A signal": (small, rows[0]),
        "1,000 signals in an array": (small, rows),
    }
    found = {title: seconds(partial(model.predict, x), 30) for title, (model, x) in inputs.items()}
    print_table(
        "`predict` in Python", ["Input", "Median ms"], [[k, f"{median(v) * 1e3:.2f}"] for k, v in found.items()]
    )


def forward_pass() -> None:
    """The limit is LeNet's multiply-adds at the rate of a large matrix product."""
    random = np.random.default_rng(0)
    product = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> limit (float[512,512] x) => (float[512,512] y) { y = MatMul(x, w) }'
    )
    product.graph.initializer.append(onnx.numpy_helper.from_array(random.random((512, 512), np.float32), "w"))
    batch, matrix = random.random((32, 1, 28, 28), np.float32), random.random((512, 512), np.float32)
    runs = {"Limit": partial(OnnxEngine(product.SerializeToString(), 1), matrix)}
    runs["Plain `model.onnx`"] = partial(OnnxEngine((STORE / "lenet/1/model.onnx").read_bytes(), 1), batch)
    for title, name in [("As served", "lenet:1"), ("As served, int8", "lenet:2")]:
        runs[title] = partial(Predictor(convserve.load(name, STORE).bundle, device="cpu", threads=1).engine, batch)
    rounds = np.array([[median(seconds(run, 30)) for run in runs.values()] for _ in range(7)]) * 1e6
    rounds *= [LENET_MULTIPLY_ADDS / 512**3] + [1 / 32] * 3
    rows = [
        [title, spread(own, 1), f"{median(own / rounds[:, 0]):.2f}"] for title, own in zip(runs, rounds.T, strict=True)
    ]
    print_table("LeNet's forward pass at batch 32", ["Graph", "µs a sample", "Of the limit"], rows)


if __name__ == "__main__":
    models()
    with tempfile.TemporaryDirectory() as scratch:
        for part in (over_http, with_more_workers, starting):
            part(Path(scratch))
    from_python()
    forward_pass()
