"""The codecs' error, speed and cycles, beside EDEN, on one core. Prints the tables of docs/results.md.

EDEN builds against torch, so install it with: pip install --no-build-isolation srrcomp
"""

import argparse
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import srrcomp
import torch
from common import print_table
from torch import nn

import joulefl
from joulefl.core.codecs import CODECS
from joulefl.core.codecs.budget import TIMED_BITS
from joulefl.core.settings.codec import CodecSettings
from joulefl.tasks.images import image_task

EDEN = srrcomp.Eden(gpuacctype="torch")


def gradients(make_model, batch):
    """Return the sizes of a model's tensors, and its gradient at every 6th of 48 Adam steps on MNIST."""
    torch.manual_seed(0)
    model, data, vectors = make_model(), image_task().train, []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def backward(samples):
        images, labels = data[torch.randint(len(data), (samples,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()]).numpy()

    for step in range(48):
        if step % 6 == 0:
            vectors.append(backward(batch))
        backward(16)
        optimizer.step()
    return tuple(weight.numel() for weight in model.parameters()), vectors


def ours(vector, bits, seed, codec="entropy"):
    payload = joulefl.encode(vector, bits, seed, codec)
    return joulefl.decode(payload), 8 * len(payload)


def eden(vector, bits, seed):
    parts = EDEN.compress(torch.from_numpy(vector), bits, seed)
    return EDEN.decompress(parts).numpy(), sum(32 * part["packed_bins"].numel() + 32 for part in parts)


def error_and_rate(trip, vectors, bits):
    """Return the mean squared error over signal, and the mean bits a weight that were sent."""
    results = [(vector, *trip(vector, bits, seed)) for seed, vector in enumerate(vectors)]
    return np.mean([(np.sum((y - x) ** 2) / np.sum(x**2), sent / len(x)) for x, y, sent in results], axis=0)


def cpu_s(calls):
    """Return the median CPU time of the calls."""
    times = []
    for call in calls:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return float(np.median(times))


def error_rows(sources):
    for name, vectors in sources.items():
        for bits in (0.25, 0.5, 1, 2, 4):
            error, sent = error_and_rate(ours, vectors, bits)
            others = ["", "", ""]
            if bits >= 1:
                uniform, _ = error_and_rate(partial(ours, codec="uniform"), vectors, bits)
                peer, peer_sent = error_and_rate(eden, vectors, bits)
                others = [f"{uniform:.3g}", f"{peer:.3g} ({peer_sent:.2f})", f"{error / peer:.2g}"]
            yield name, bits, f"{error:.3g} ({sent:.2f})", *others


def speed_rows(sources, largest):
    for name, vector in sources.items():
        for weights, repeats in ((10**5, 9), (largest, 1)):
            long = np.resize(vector, weights)
            for bits in (1, 2, 4):
                own, peer = (cpu_s(partial(f, long, bits, s) for s in range(repeats)) for f in (ours, eden))
                yield name, f"{weights:,}", bits, f"{1e3 * own:.1f}", f"{1e3 * peer:.0f}", f"{peer / own:.1f}"


def cycle_rows(sizes, vectors, clock_hz):
    timed = {"entropy": TIMED_BITS, "top-k": TIMED_BITS, "uniform": (1, 4, 8), "none": (32,)}
    for name, widths in timed.items():
        codec = CODECS[name](CodecSettings(), sizes)
        for bits in widths:
            encodes = [partial(codec.encode, vector, bits, seed) for seed, vector in enumerate(5 * vectors)]
            decodes = [partial(codec.decode, encode(), bits, seed) for seed, encode in enumerate(encodes)]
            yield (
                name,
                bits,
                *(f"{cpu_s(calls) * clock_hz / codec.weights:.1f}" for calls in (encodes, decodes)),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=10**7, help="weights in the long vectors")
    parser.add_argument("--clock-mhz", type=float, help="the core's clock; by default, from /proc/cpuinfo")
    options = parser.parse_args()
    clock_mhz = options.clock_mhz or float(
        re.findall(r"cpu MHz\s*: (\S+)", Path("/proc/cpuinfo").read_text())[0]
    )
    torch.set_num_threads(1)
    sizes, cnn = gradients(image_task().model, batch=2)
    _, mlp = gradients(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), 2
    )
    gaussian = list(np.random.default_rng(0).standard_normal((4, 10**5), dtype=np.float32))

    header = ("Vector", "Bits", "`entropy` (bits sent)", "`uniform`", "EDEN (bits sent)", "`entropy` / EDEN")
    print_table(header, error_rows({"CNN": cnn, "MLP": mlp, "Gaussian": gaussian}))
    header = ("Vector", "Weights", "Bits", "`entropy`, ms", "EDEN, ms", "Times faster")
    print_table(header, speed_rows({"CNN": cnn[4], "Gaussian": gaussian[0]}, options.largest))
    print_table(("Codec", "Bits", "Encode", "Decode"), cycle_rows(sizes, cnn, 1e6 * clock_mhz))
    print(f"Cycles a weight are CPU time at {clock_mhz:.0f} MHz.")


if __name__ == "__main__":
    main()
