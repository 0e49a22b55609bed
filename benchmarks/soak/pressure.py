"""Checks of a server under many, large or bad requests."""

import asyncio
import base64
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
from PIL import ExifTags, Image

from convserve.predictor import Predictor
from convserve.store.versions import Store

from .. import synthetic
from ..servers import HERE
from .rig import MIB, SEVEN, Client, serving


async def memory(home, total):
    random, pixels = np.random.default_rng(0), json.dumps(np.asarray(Image.open(io.BytesIO(SEVEN))).tolist()).encode()
    (home / "mix").mkdir()
    for index in range(1000):
        body = bytearray(pixels if index % 10 > 7 else SEVEN)
        if index % 2:
            at = random.integers(len(body))
            body[at : at + random.integers(40)] = random.bytes(random.integers(4))
        (home / "mix" / str(index)).write_bytes(random.bytes(60) if index % 10 == 3 else body)
    async with serving(home, 1) as server:
        worker, sizes, counts = psutil.Process((await server.pids())[0]), [], {}
        command = [
            "wrk",
            "-t1",
            "-c64",
            "-d5s",
            "-s",
            HERE / "load.lua",
            f"http://127.0.0.1:{server.port}/predictions/digits",
        ]
        for _ in range(max(4, total // 2000)):
            subprocess.run([*command, "--", home / "mix", "1000"], stdout=subprocess.DEVNULL, check=True)
            sizes.append(worker.memory_info().rss / MIB)
            lines = (await Client(server.port + 2).call("GET", "/metrics"))[2].decode().splitlines()
            counts = {line[8:11]: int(float(line.split()[-1])) for line in lines if line.startswith("Requests")}
            if sum(counts.values()) >= total and len(sizes) >= 4:
                break
    warm = sizes[len(sizes) // 4]
    text = f"Mixed requests, {counts}: the worker held {warm:.0f} MB once warm, {sizes[-1]:.0f} MB at the end"
    return not counts["5XX"] and sizes[-1] < 1.05 * warm, text


def encoded(image, format, **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


async def neighbours(home, _):
    digit = Image.open(io.BytesIO(SEVEN))
    large = {
        "12-megapixel photos": encoded(digit.convert("RGB").resize((4000, 3000)), "JPEG"),
        "10,000-sample JSON requests": json.dumps([np.asarray(digit).tolist()] * 10_000).encode(),
    }
    passed, lines = True, []
    async with serving(home, 1) as server:
        small = Client(server.port)
        for name, body in large.items():
            delays = []
            for _ in range(3):
                heavy = asyncio.create_task(Client(server.port).call("POST", "/predictions/digits", body))
                while not heavy.done():
                    start = time.perf_counter()
                    await small.call("POST", "/predictions/digits", SEVEN)
                    delays.append(1000 * (time.perf_counter() - start))
                    await asyncio.sleep(0.002)
                passed &= heavy.result()[0] == 200 and max(delays) < 100
            lines.append(f"Small requests beside {name}: median {np.median(delays):.1f} ms, worst {max(delays):.0f} ms")
    return passed, "\n     ".join(lines)


async def peak_megabytes(server):
    status = Path(f"/proc/{(await server.pids())[0]}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


async def overload(home, _):
    """A small model's latency while another, in the same worker, is sent more than it can take."""
    store, image = home / "model_store", encoded(Image.new("RGB", (32, 32), "teal"), "PNG")
    synthetic.publish(store, "small", (3, 32, 32))
    synthetic.publish(store, "quick", (3, 32, 32), (16, 64, 64))
    synthetic.publish(store, "slow", (3, 32, 32), (64, 128, 256))
    (home / "flood").mkdir()
    (home / "flood/0").write_bytes(image)
    floods = [("predictions", "quick", 256), ("predictions", "slow", 1200), ("explanations", "slow", 16)]
    passed, lines = True, []
    async with serving(home, 1) as server:
        client = Client(server.port)

        async def median_milliseconds():
            delays, end = [], time.perf_counter() + 3
            while (start := time.perf_counter()) < end:
                assert (await client.call("POST", "/predictions/small", image))[0] == 200
                delays.append(1000 * (time.perf_counter() - start))
                await asyncio.sleep(0.003)
            return np.median(delays)

        idle = await median_milliseconds()
        for route, name, clients in floods:
            batch = 1000 * Predictor(Store(store).open(name), threads=1).warm_up()
            url = f"http://127.0.0.1:{server.port}/{route}/{name}"
            command = ["wrk", "-t1", f"-c{clients}", "-d5s", "-s", HERE / "load.lua", url, "--", home / "flood", "1"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as flood:
                await asyncio.sleep(1)
                beside = await median_milliseconds()
            passed &= beside <= 5 * idle + batch and flood.returncode == 0
            lines.append(f"{beside:.2f} ms beside {clients} clients of /{route}/{name} (its batch: {batch:.1f} ms)")
            await asyncio.sleep(3)
    return passed, "\n     ".join([f"A model's median latency: {idle:.2f} ms on an idle server", *lines])


async def worst(home, _):
    """The costliest requests that the default limits let in, one after another to the same worker."""
    for name, shape, classes in [("photos", (3, 224, 224), 10), ("wide", (1, 4, 4), 1000), ("grey", (1, 28, 28), 10)]:
        synthetic.publish(home / "model_store", name, shape, classes=classes)

    def images(count):
        return json.dumps([base64.b64encode(encoded(Image.new("RGB", (8, 8)), "JPEG")).decode()] * count).encode()

    def tensors(count, **fields):
        tensor = {"name": "x", "datatype": "FP32", "shape": [count, 1, 4, 4], "data": [0.5] * (16 * count)}
        return json.dumps({"inputs": [tensor], **fields}).encode()

    def huge(mode, format, megapixels, colour=0, **options):
        side = int(megapixels**0.5 * 1000)
        return "/predictions/photos", lambda: encoded(Image.new(mode, (side, side), colour), format, **options)

    def dim_deep_png():
        """Pillow cannot write 16-bit colour, so the header of a wider 8-bit image is changed."""
        content = bytearray(encoded(Image.new("RGB", (8000, 4000)), "PNG"))
        content[16:26] = struct.pack(">IIBB", 4000, 4000, 16, 2)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        return bytes(content)

    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    binary = {"parameters": {"binary_data_output": True}}
    requests = {
        "5,000 small JPEGs to a 224x224 model": ("/predictions/photos", lambda: images(5000)),
        "13 explanations at 224x224": ("/explanations/photos", lambda: images(13)),
        "a 128-megapixel PNG": huge("RGB", "PNG", 128),
        "a 128-megapixel JPEG, sideways": huge("RGB", "JPEG", 128, exif=sideways),
        "a 53-megapixel progressive CMYK JPEG": huge("CMYK", "JPEG", 53, progressive=True),
        "a 40-megapixel PNG with alpha": huge("RGBA", "PNG", 40, (9, 9, 200, 128)),
        "a 40-megapixel 16-bit grey PNG": huge("I;16", "PNG", 40, 300),
        "a 26-megapixel WebP with alpha": huge("RGBA", "WEBP", 26.6, (9, 9, 200, 128), lossless=True, method=0),
        "a dim 16-megapixel PNG in 16-bit colour": ("/predictions/photos", dim_deep_png),
        "10,000 samples as JSON": ("/predictions/grey", lambda: json.dumps([[0.1234] * 784] * 10_000).encode()),
        "10,000 samples as CSV": ("/predictions/grey", lambda: (b"0.12345," * 783 + b"0\n") * 10_000),
        "10,000 samples as objects": (
            "/predictions/grey",
            lambda: json.dumps([{"data": [0.1234] * 784}] * 10_000).encode(),
        ),
        "10,000 rankings of 190 labels": (
            "/predictions/wide?top_k=190",
            lambda: json.dumps([[0.5] * 16] * 10_000).encode(),
        ),
        "3 million probabilities as JSON": ("/v2/models/wide/infer", lambda: tensors(3000)),
        "10 million probabilities as bytes": ("/v2/models/wide/infer", lambda: tensors(10_000, **binary)),
    }
    passed, lines = True, []
    async with serving(home, 1) as server:
        for name, (path, make) in requests.items():
            Path(f"/proc/{(await server.pids())[0]}/clear_refs").write_text("5")  # This resets the peak.
            status = (await Client(server.port).call("POST", path, make()))[0]
            peak = await peak_megabytes(server)
            passed &= status == 200 and peak < 1000
            lines.append(f"{peak:5.0f} MB, status {status}: {name}")
    return passed, "\n     ".join(["A worker's peak memory for one request:", *lines])


async def many(home, _):
    first = synthetic.publish(home / "model_store", "model0", (3, 32, 32), (64, 128, 256, 160))
    for index in range(1, 200):
        shutil.copytree(first.folder.parent, home / f"model_store/model{index}", copy_function=os.link)
    megabytes, start = (first.folder / "model.onnx").stat().st_size / 1e6, time.perf_counter()
    batch = json.dumps([base64.b64encode(SEVEN).decode()] * 32).encode()
    async with serving(home, 1) as server:
        client = Client(server.port)
        statuses = {(await client.call("GET", "/v2/health/ready"))[0]}
        seconds = time.perf_counter() - start
        statuses |= {(await client.call("POST", f"/predictions/model{index}", batch))[0] for index in range(200)}
        peak = await peak_megabytes(server)
    text = f"200 models of {megabytes:.1f} MB: ready in {seconds:.1f} s; {peak:.0f} MB after a full batch for each"
    return statuses == {200} and seconds < 20 and peak < 1500, text


async def limits(home, _):
    size = 63 * MIB
    bodies = {
        "65 MiB": lambda: bytes(65 * MIB),
        "400 megapixels": lambda: encoded(Image.new("1", (20000, 20000)), "PNG"),
        "10,001 samples": lambda: json.dumps([[0] * 784] * 10_001).encode(),
        "nesting": lambda: b"[" * size,
        "numbers": lambda: b"[" + b"0," * (size // 2) + b"0]",
        "lists": lambda: b"[" + b"[0]," * (size // 4) + b"[0]]",
        "objects": lambda: b"[" + b'{"a":0},' * (size // 8) + b"{}]",
        "CSV rows": lambda: b"0\n" * (size // 2),
        "form parts": lambda: (
            b'--a\r\nContent-Disposition: form-data; filename="a"\r\n\r\n1\r\n' * (size // 60) + b"--a--"
        ),
    }
    async with serving(home, 1) as server:
        results = {}
        for name, make in bodies.items():
            body, start = make(), time.perf_counter()
            status = (await Client(server.port).call("POST", "/predictions/digits", body))[0]
            results[name] = status, time.perf_counter() - start
        peak = await peak_megabytes(server)
    slowest = max(results, key=lambda name: results[name][1])
    statuses = {status for status, _ in results.values()}
    text = f"{len(results)} requests past a limit: status {statuses}, peak {peak:.0f} MB, "
    text += f"slowest {results[slowest][1]:.2f} s ({slowest})"
    return statuses == {413} and peak < 1000, text


async def schema(home, _):
    async with serving(home, 1) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"http://127.0.0.1:{server.port}/openapi.json",
        ]
        command += [
            "--checks",
            "not_a_server_error,response_schema_conformance",
            "--max-examples",
            "100",
            "--seed",
            "0",
        ]
        result = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=600)
    if result.returncode:
        return False, result.stdout[-3000:]
    return True, "schemathesis: " + next(line.strip() for line in result.stdout.splitlines() if " generated," in line)
