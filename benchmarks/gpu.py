"""Our GPU engine beside plain TorchScript on the same card: a NumPy batch in, NumPy logits out.

    python -m benchmarks.gpu

Ours runs in float32. The plain one may use TF32 in its convolutions, as every trace does.
Rounds alternate, and ratios are taken within a round.
"""

import time
import warnings
from statistics import median

import numpy as np
import torch

import convserve

from .workloads import STORE, models, print_table, spread

MODELS = {"lenet": "LeNet", "handwriting": "`cnn2d`", "small": "Two-convolution 1D-CNN", "cnn1d": "`cnn1d`"}
ROUNDS, CALLS = 5, 300


def plain_torchscript(name: str):
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.load(STORE / name / "1/model.pt", "cuda").eval()

    @torch.inference_mode()
    def run(batch):
        return module(torch.from_numpy(batch).cuda()).cpu().numpy()

    return run


def microseconds(run, batches) -> float:
    times = []
    for batch in batches:
        start = time.perf_counter()
        run(batch)
        times.append(time.perf_counter() - start)
    return median(times) * 1e6


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    models()
    rows = []
    for name, title in MODELS.items():
        ours, on_cpu = (convserve.load(name, STORE, device=device) for device in ("cuda", "cpu"))
        plain = plain_torchscript(name)
        for size in (1, 32):
            batches = np.random.default_rng(size).random((CALLS, size, *ours.contract.shape), np.float32)
            for batch in batches[:20]:  # also lets the JIT optimise
                expected = on_cpu.engine(batch)["logits"]
                np.testing.assert_allclose(ours.engine(batch)["logits"], expected, atol=1e-4)
                np.testing.assert_allclose(plain(batch), expected, atol=1e-2)
            mine, theirs = np.transpose(
                [[microseconds(run, batches) for run in (ours.engine, plain)] for _ in range(ROUNDS)]
            )
            rows.append([title, size, spread(mine, 0), spread(theirs, 0), f"{median(theirs / mine):.1f}"])
    header = ["Model", "Batch", "convserve, µs", "Plain TorchScript, µs", "Times as fast"]
    print_table(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", header, rows)


if __name__ == "__main__":
    main()
