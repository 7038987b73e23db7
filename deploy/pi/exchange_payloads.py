"""Check that another Python, such as an arm64 one, reads our payloads to the bit, and we read its.

python exchange_payloads.py COMMAND THAT STARTS THE OTHER PYTHON
"""

import json
import platform
import subprocess
import sys
from zlib import crc32

import numpy as np

from joulefl.core.codecs import make_codec
from joulefl.core.deltas import DeltaCodec
from joulefl.core.settings.codec import CodecSettings

SIZES = (800, 25_600, 32, 78_400)
CASES = (
    [("entropy", bits) for bits in (0.125, 0.5, 1, 2, 4, 8)]
    + [("uniform", b) for b in (1, 3, 8)]
    + [("top-k", 1), ("none", 32)]
)
DELTAS = 10
_DELTA_CODEC = DeltaCodec(SIZES, seed=0)


def vector(seed: int) -> np.ndarray:
    """Return heavy-tailed values, made from integers so that every machine gets the same."""
    draws = np.random.default_rng(seed).integers(1, 2**16, (2, sum(SIZES)))
    return ((draws[0] - 2**15) / (draws[1] + 64) / 1024).astype(np.float32)


def encode() -> list[str]:
    """Return a payload for each case, then a chain of the downlink's deltas."""
    payloads = [
        make_codec(CodecSettings(name=name), SIZES).encode(vector(seed), bits, seed)
        for seed, (name, bits) in enumerate(CASES)
    ]
    deltas = [_DELTA_CODEC.encode(vector(0), vector(step), 1, (0, step))[0] for step in range(DELTAS)]
    return [payload.hex() for payload in payloads + deltas]


def decode(texts: list[str]) -> list[int]:
    """Return a checksum of each decoded vector, and of the weights after all the deltas."""
    payloads = [bytes.fromhex(text) for text in texts]
    vectors = [
        make_codec(CodecSettings(name=name), SIZES).decode(payloads[seed], bits, seed)
        for seed, (name, bits) in enumerate(CASES)
    ]
    weights = vector(0)
    for version, delta in enumerate(payloads[len(CASES) :]):
        weights = _DELTA_CODEC.apply(weights, delta, (0, version))
    return [crc32(values.tobytes()) for values in (*vectors, weights)]


def main(command: list[str]) -> bool:
    ours = encode()
    answer = subprocess.run(
        [*command, __file__], input=json.dumps(ours), stdout=subprocess.PIPE, text=True, check=True
    )
    machine, theirs, read_ours, read_theirs = json.loads(answer.stdout)
    names = [f"{name}, {bits:g} bits" for name, bits in CASES] + [f"{DELTAS} deltas in a row"]
    there, back = np.equal(decode(ours), read_ours), np.equal(decode(theirs), read_theirs)
    here = platform.machine()
    print(f"| Payload | {here} to {machine} | {machine} to {here} |\n| --- | --- | --- |")
    for name, *same in zip(names, there, back, strict=True):
        print(f"| {name} |", *("identical |" if equal else "DIFFERENT |" for equal in same))
    return bool(there.all() and back.all())


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(not main(sys.argv[1:]))
    own = encode()
    print(json.dumps([platform.machine(), own, decode(json.load(sys.stdin)), decode(own)]))
