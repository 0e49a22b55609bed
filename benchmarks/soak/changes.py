"""Checks of a busy server while its models or its processes change."""

import asyncio
import time

import psutil

import convserve

from .rig import SEVEN, Client, failures, load, serving


async def swaps(home, _):
    expected = {v: convserve.load(f"digits:{v}", home / "model_store").predict(SEVEN)["7"] for v in "12"}
    async with serving(home, 2) as server, load(server.port) as seen:
        stale = 0
        for version in "12" * 25:
            await Client(server.port + 1).call("PUT", f"/models/digits/{version}/set-default")
            stale += (await Client(server.port).call("POST", "/predictions/digits", SEVEN))[1][
                "x-model-version"
            ] != version
            await asyncio.sleep(0.1)
    wrong = stale + sum(n for (status, v, p), n in seen.items() if status == 200 and abs(p - expected[v]) > 1e-5)
    text = (
        f"50 swaps under 64 clients: {seen.total():,} requests, {failures(seen)} failed, {wrong} from the wrong model"
    )
    return not failures(seen) and not wrong and abs(expected["1"] - expected["2"]) > 1e-4, text


async def sigterm(home, _):
    async with serving(home, 2) as server, load(server.port) as seen:
        server.process.terminate()
        status = await asyncio.to_thread(server.process.wait, 40)
    return not failures(
        seen
    ) and not status, f"SIGTERM under 64 clients: {seen.total():,} requests, {failures(seen)} unanswered"


async def kill(home, _):
    async with serving(home, 2) as server, load(server.port) as seen:
        victim = psutil.Process((await server.pids())[0])
        own = sum(connection.status == "ESTABLISHED" for connection in victim.net_connections())
        start = time.perf_counter()
        victim.kill()
        while (len(pids := await server.pids()) < 2 or victim.pid in pids) and time.perf_counter() < start + 30:
            await asyncio.sleep(0.02)
        seconds = time.perf_counter() - start
    return (
        failures(seen) <= own and seconds < 2,
        f"A worker with {own} clients killed: {failures(seen)} requests failed; back in {seconds:.2f} s",
    )
