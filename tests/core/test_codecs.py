"""The codecs against their closed forms, their budgets, and damaged payloads."""

import contextlib
import hashlib
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import joulefl
from joulefl.core.codecs import CODECS, entropy
from joulefl.core.codecs.dither import CHUNK, dither, dither_words
from joulefl.core.codecs.frames import INDEX_LIMIT, Frame, read_frame
from joulefl.core.codecs.rate import RateControl
from joulefl.core.errors import InputError, PayloadError
from joulefl.core.settings.codec import CodecSettings

pytestmark = pytest.mark.filterwarnings("error")


def codec(name, *sizes, **options):
    return CODECS[name](CodecSettings(**options), sizes)


def normal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, dtype=np.float32)


def gradient_like(count, seed=0):
    """Heavy tails, stretches of very different size, and zeros."""
    random = np.random.default_rng(seed)
    scales = np.exp(random.normal(0, 1.5, count // 500 + 1)).repeat(500)[:count]
    return (random.laplace(size=count) * scales * (random.random(count) < 0.7)).astype(np.float32)


def estimates(coder, vector, bits, draws):
    return np.array([coder.decode(coder.encode(vector, bits, s), bits, s) for s in range(draws)], dtype=float)


def assert_unshrunk(draws, vector):
    """Bias from rate control or dropping would shorten the estimate along the vector."""
    gains = draws @ vector / (vector @ vector)
    assert abs(gains.mean() - 1) < 4 * stats.sem(gains) + 1e-6


def test_the_dither_follows_its_definition_in_plain_integers():
    table = struct.unpack("<5i", hashlib.shake_128(b"joulefl dither").digest(20))
    a, b = struct.unpack("<2i", hashlib.shake_128(b"7 131072").digest(8))
    expected = [(a * t + b + 2**31) % 2**32 - 2**31 for t in table]
    assert dither_words(7, slice(CHUNK, CHUNK + 5)).tolist() == expected


def test_the_dither_is_uniform_and_uncorrelated():
    draws = np.array([dither(seed, slice(0, 6)) for seed in range(4000)])
    assert min(stats.kstest(column, "uniform", (-0.5, 1)).pvalue for column in draws.T) > 1e-3
    assert np.abs(np.corrcoef(draws.T) - np.eye(6)).max() < 4 / np.sqrt(len(draws))


@pytest.mark.parametrize("width", range(1, 17))
@pytest.mark.parametrize("value", [0.0, 0.013, -12.5])
def test_subtracted_dither_leaves_a_uniform_error_whatever_the_input(width, value):
    count, step = CHUNK + 1001, 25 / (2**width - 1)
    coder, vector = codec("uniform", count, range=25), np.full(count, value, np.float32)
    payload = coder.encode(vector, width, 3)
    error = (coder.decode(payload, width, 3) - vector).astype(float) / step
    assert 8 * len(payload) == coder.payload_bits(width) == 8 * -(-count * width // 8)
    assert abs(error.mean()) < 4 / np.sqrt(12 * count) + 2e-7 * 2**width  # the second term is float32's
    assert error.var() == pytest.approx(1 / 12, rel=4 * np.sqrt(0.8 / count))


@pytest.mark.parametrize("fraction", [0.1, 0.5])
def test_without_subtraction_the_error_is_that_of_stochastic_rounding(fraction):
    coder = codec("uniform", 50_000, range=3, subtractive=False)
    (estimate,) = estimates(coder, np.full(50_000, fraction - 0.5, np.float32), 2, 1)
    assert np.unique(estimate) == pytest.approx([-0.5, 0.5], abs=1e-6)
    assert stats.binomtest(int((estimate > 0).sum()), 50_000, fraction).pvalue > 1e-3


def test_a_fixed_range_clips_and_a_fitted_one_follows_each_tensor():
    (clipped,) = estimates(codec("uniform", 2, range=2), np.array([-3e38, 7], np.float32), 8, 1)
    assert clipped == pytest.approx([-1, 1], abs=1 / 255)
    tensors = [normal(20_000) + 5, 1e-6 * normal(30_000), np.full(3, 0.3, np.float32)]
    vector = np.concatenate(tensors)
    (error,) = estimates(codec("uniform", 20_000, 0, 30_000, 3), vector, 3, 1) - vector
    for tensor, part in zip(tensors, np.split(error, [20_000, 50_000]), strict=True):
        assert np.mean(part**2) == pytest.approx((np.ptp(tensor) / 7) ** 2 / 12, rel=0.03, abs=0)


@given(st.integers(1, CHUNK), st.floats(0, 1), st.integers(1, 20), st.integers(0, 99))
def test_frames_are_lossless(length, density, octaves, seed):
    random = np.random.default_rng(seed)
    sizes = np.minimum(2 ** random.uniform(0, octaves, length) // 1, INDEX_LIMIT - 1)
    indices = (sizes * random.choice([-1, 1], length) * (random.random(length) < density**8)).astype("f4")
    indices[-1] = 1 - INDEX_LIMIT
    frame = Frame(indices)
    places, values, end = read_frame(bytes(frame), 0, length)
    assert end == len(frame) == len(bytes(frame))
    assert np.array_equal(places, np.flatnonzero(indices))
    assert np.array_equal(values, indices[places])


@pytest.mark.parametrize("bits", [0.1, 0.25, 1, 4, 8])
@pytest.mark.parametrize("make", [normal, gradient_like])
def test_entropy_fills_its_budget_and_errs_as_the_formula_says(make, bits):
    vector, coder = make(2 * CHUNK + 5000), codec("entropy", 2 * CHUNK + 5000)
    vector[vector == 0] = 1e-20
    payload = coder.encode(vector, bits, 1)
    assert 0.9 <= 8 * len(payload) / coder.payload_bits(bits) <= 1
    (step,) = struct.unpack_from("<f", payload, 1)
    fractions = vector.astype(float) / step % 1
    blocks = np.split(fractions * (1 - fractions), range(entropy.BLOCK, len(vector), entropy.BLOCK))
    expected = sum(len(v) * (v.mean() - 3 * v.mean() ** 2) for v in blocks) * step**2
    assert np.sum((coder.decode(payload, bits, 1) - vector) ** 2) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_entropy_is_within_a_bit_of_the_gaussian_bound(bits):
    vector = normal(100_000)
    error = np.mean((joulefl.decode(joulefl.encode(vector, bits)) - vector) ** 2)
    assert 1 / (4**bits - 1) < error < 1 / (4 ** (bits - 0.7) - 1)


@pytest.mark.parametrize(("count", "bits"), [(20, 2), (300, 0.1), (300, 3)])
def test_entropy_is_unbiased(count, bits):
    vector = normal(count)
    draws = estimates(codec("entropy", count), vector, bits, 600)
    assert_unshrunk(draws, vector)
    assert np.sum((draws.mean(0) - vector) ** 2) < 2.2 * np.sum(stats.sem(draws) ** 2)


def test_entropy_stays_unbiased_when_payloads_often_come_out_too_long(monkeypatch):
    choose_step = RateControl.choose_step
    monkeypatch.setattr(RateControl, "choose_step", lambda *arguments: 0.45 * choose_step(*arguments))
    vector, coder = np.abs(normal(600)), codec("entropy", 600)
    assert 0.2 < np.mean([coder.encode(vector, 0.1, seed)[0] > 0 for seed in range(40)]) < 0.9
    assert_unshrunk(estimates(coder, vector, 0.1, 700), vector)


@pytest.mark.parametrize("bits", [0.5, 1, 2.5])
def test_standalone_uniform_is_unbiased_when_its_headers_crowd_values_out(bits):
    vector = np.linspace(-1, 2.1, 400, dtype=np.float32)
    draws = np.array([joulefl.decode(joulefl.encode(vector, bits, seed, "uniform")) for seed in range(1000)])
    assert np.abs(stats.ttest_1samp(draws, vector).statistic).max() < 4.5


any_floats = st.floats(width=32, allow_nan=False, allow_infinity=False)


@settings(max_examples=250)
@given(
    arrays(np.float32, st.integers(0, 70) | st.integers(0, 6000), elements=any_floats),
    st.floats(0.1, 16),
    st.integers(-(2**70), 2**70),
    st.sampled_from(["entropy", "uniform"]),
)
def test_any_vector_fits_any_budget(vector, bits, seed, name):
    payload = joulefl.encode(vector, bits, seed, name)
    estimate = joulefl.decode(payload)
    assert len(payload) <= max(np.ceil(len(vector) * bits / 8), 32)
    assert estimate.shape == vector.shape and estimate.dtype == np.float32 and np.isfinite(estimate).all()


@pytest.mark.parametrize("name", ["entropy", "uniform"])
@pytest.mark.parametrize("scale", [1e-42, 1e-20, 1e20, 5e37])
def test_the_scale_does_not_matter(name, scale):
    vector = (normal(5000) * np.float64(scale)).astype(np.float32)
    vector[vector == 0] = scale
    error = joulefl.decode(joulefl.encode(vector, 6, 0, name)).astype(float) - vector
    assert np.mean((error / scale) ** 2) < 2e-3


def test_zeros_stay_zero_and_a_spike_survives():
    vector = np.zeros(300_000, np.float32)
    assert not joulefl.decode(joulefl.encode(vector, 0.1)).any()
    vector[-7] = 1e6
    assert joulefl.decode(joulefl.encode(vector, 0.1)) == pytest.approx(vector, abs=2)


def zeros_of(kind, rows, columns):
    """Where a matrix of a model gets no gradient."""
    zeros, random = np.zeros((rows, columns), bool), np.random.default_rng(1)
    if kind == "one weight":
        zeros[rows // 2, 1] = True
    elif kind == "padding row":
        zeros[0] = True
    elif kind == "unused rows":
        zeros[random.random(rows) < 0.9] = True
    elif kind == "frozen columns":
        zeros[:, ::3] = True
    elif kind == "causal mask":
        zeros = np.triu(~zeros, 1)
    else:
        zeros = random.random(zeros.shape) < 0.5
    return zeros.ravel()


@pytest.mark.parametrize("shape", [(3, 4), (20, 8), (300, 50)])
@pytest.mark.parametrize(
    "kind", ["one weight", "padding row", "unused rows", "frozen columns", "causal mask", "pruning mask"]
)
def test_zeros_decode_to_zero(kind, shape):
    zeros = np.append(zeros_of(kind, *shape), [False] * 5)
    vector = np.where(zeros, 0, normal(len(zeros)) + 0.5)
    for bits in (0.1, 1, 2, 3, 8, 16):
        for name in CODECS:
            coder = codec(name, len(zeros) - 5, 5)
            (estimate,) = estimates(coder, vector, coder.nearest_width(bits), 1)
            assert not estimate[zeros].any()
            assert bits < 8 or np.mean((estimate - vector) ** 2) < 0.1 * np.mean(vector**2)
        for name in ("entropy", "uniform"):
            assert not joulefl.decode(joulefl.encode(vector, bits, 1, name))[zeros].any()


def test_zeros_cost_next_to_nothing():
    rows = normal(20_000).reshape(400, 50)
    table = np.zeros((4000, 50), np.float32)
    table[np.random.default_rng(0).permutation(4000)[:400]] = rows
    alone, among_zeros = (
        np.sum((joulefl.decode(joulefl.encode(vector, bits)) - vector.ravel()) ** 2)
        for vector, bits in ((rows, 4), (table, 0.46))  # 10,000 and 11,500 bytes
    )
    assert among_zeros < alone
    assert len(codec("entropy", 10**6).encode(np.eye(1, 10**6, 77, dtype=np.float32)[0], 8, 0)) < 100


@pytest.mark.parametrize(
    ("name", "count", "bits"),
    [("entropy", 60, 1), ("entropy", 300, 1), ("entropy", 1000, 2), ("uniform", 60, 1), ("uniform", 60, 3)],
)
def test_keeping_zeros_adds_no_bias(name, count, bits):
    vector = normal(count) + 0.3
    vector[: count // 5] = 0
    draws = estimates(codec(name, count), vector, bits, 400)
    assert_unshrunk(draws, vector)
    assert np.sum((draws.mean(0) - vector) ** 2) < 2.2 * np.sum(stats.sem(draws) ** 2)


@given(
    arrays(np.float32, st.integers(1, 70) | st.integers(1, 6000), elements=any_floats | st.just(0)),
    st.floats(0.1, 16),
    st.sampled_from(list(CODECS)),
)
def test_the_encoders_estimate_is_the_decoders_to_the_bit(vector, bits, name):
    coder = codec(name, len(vector))
    bits = coder.nearest_width(bits)
    payload, estimate = coder.encode_with_estimate(vector, bits, 5)
    assert payload == coder.encode(vector, bits, 5) and 8 * len(payload) <= coder.payload_bits(bits)
    assert estimate.tobytes() == coder.decode(payload, bits, 5).tobytes()
    assert np.isfinite(estimate).all() and not estimate[vector == 0].any()


@pytest.mark.parametrize("name", ["entropy", "top-k"])
@pytest.mark.parametrize("bits", [0.25, 3])
def test_long_vectors_nearly_fill_their_budget_and_the_estimate_is_the_decoders(name, bits):
    vector, coder = gradient_like(CHUNK + 9000), codec(name, CHUNK + 9000)
    vector[5000:20_000] = 0
    payload, estimate = coder.encode_with_estimate(vector, bits, 2)
    assert 0.85 < 8 * len(payload) / coder.payload_bits(bits) <= 1
    assert estimate.tobytes() == coder.decode(payload, bits, 2).tobytes()


@pytest.mark.parametrize("bits", [0.1, 0.5, 2])
@pytest.mark.parametrize("make", [normal, gradient_like])
def test_top_k_keeps_the_largest_and_beats_plain_pairs_of_index_and_value(make, bits):
    vector, coder = make(40_000), codec("top-k", 40_000)
    (estimate,) = estimates(coder, vector, bits, 1)
    kept = estimate != 0
    assert np.abs(vector[kept]).min() >= np.abs(vector[~kept]).max()
    assert np.array_equal(np.sign(estimate[kept]), np.sign(vector[kept]))
    pairs = int(40_000 * bits / 24)  # 16 bits for the place, and 8 for a value that we take as exact
    assert kept.sum() > 1.5 * pairs
    assert np.sum((estimate - vector) ** 2) < np.sum(np.sort(vector**2)[:-pairs])


def test_top_k_with_error_feedback_delivers_all_of_a_vector_of_ties():
    vector, coder = np.resize(np.float32([1, -1, -1]), 5000), codec("top-k", 5000)
    vector *= np.random.default_rng(0).choice([-1, 1], 5000)
    residual = vector.copy()
    for _ in range(60):
        residual -= coder.encode_with_estimate(residual, 0.25, 0)[1]
    assert coder.error_feedback and np.abs(residual).max() < 0.01


# What the first release's `joulefl.encode` wrote for sin(i)⁹⁹, and for sin(i).
FRAMES = (
    "e12c010000840abaab002e588e3e192e0020294901002a161816541817541717551817155617551717153f1717541717"
    "541717541717561756171556181555c6808413908782bb2ff8d082edb879000365c5"
)
UNIFORM = (
    "e2c8000000840abaab006024b8cafc7f3f50bba62254e71cf28b8e71513861c71c38e38808fac6a8af85555c738a3865"
    "65e32aaae71fc73c71ef1c70e38e38e1c78e38e38e1c71c38ea99f"
)
FIXED_WIDTH = "e10c000000840abaab40c031aebbf8a27e3f80ecf4921f055cd4ffb53a004b3a"


@pytest.mark.parametrize(
    ("payload", "count", "power", "error"),
    [(FRAMES, 300, 99, 0.28), (UNIFORM, 200, 1, 0.34), (FIXED_WIDTH, 12, 1, 0.01)],
)
def test_payloads_of_the_first_release_decode(payload, count, power, error):
    assert joulefl.decode(bytes.fromhex(payload)) == pytest.approx(
        np.sin(np.arange(count)) ** power, abs=error
    )


def test_none_is_exact():
    vector = gradient_like(100)
    assert np.array_equal(joulefl.decode(joulefl.encode(vector, codec="none")), vector)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"vector": [1, np.nan]}, "NaN"),
        ({"vector": [1e300]}, "too large"),
        ({"vector": ["1"]}, "not real numbers"),
        ({"vector": [[1], [1, 2]]}, "not an array"),
        ({"vector": np.broadcast_to(0.0, 2**28 + 1)}, "limit"),
        ({"bits": 0.05}, "bits"),
        ({"bits": float("nan")}, "bits"),
        ({"seed": 0.5}, "seed"),
        ({"codec": "zip"}, "choose entropy"),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises(InputError, match=named):
        joulefl.encode(**{"vector": [1.0], **arguments})


def damaged(payload, random):
    data = bytearray(payload)
    for place in random.integers(min(len(data), random.choice([16, 10**6])), size=random.integers(1, 4)):
        data[place] = random.integers(256)
    return bytes(data[: random.integers(len(data))] if random.random() < 0.2 else data)


def sealed(content):
    return content + zlib.crc32(content).to_bytes(4, "little")[:2]


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize(("count", "bits"), [(20, 4), (3000, 0.5), (3000, 8)])
def test_damage_gives_a_payload_error_or_finite_values(name, count, bits):
    random, vector = np.random.default_rng(0), gradient_like(count)
    coder = codec(name, count)
    width = coder.nearest_width(bits)
    inner, outer = (
        coder.encode(vector, width, 0),
        joulefl.encode(vector, bits, 0, name.replace("top-k", "entropy")),
    )
    for _ in range(300):
        with contextlib.suppress(PayloadError):
            estimate = coder.decode(damaged(inner, random), width, 0)
            assert estimate.shape == (count,) and np.isfinite(estimate).all()
        with contextlib.suppress(PayloadError):  # with a good checksum, so that it gets past that
            assert np.isfinite(joulefl.decode(sealed(damaged(outer[:-2], random)))).all()
    for broken in (outer[:-1], outer + b"\0", outer[:12] + bytes([outer[12] ^ 1]) + outer[13:], b"", "text"):
        with pytest.raises(PayloadError):
            joulefl.decode(broken)


def test_a_short_payload_cannot_claim_a_long_vector():
    huge_frame = b"\xa0" + struct.pack("<I", 2**31) + b"\x03\x00\x01\x00"
    bodies = {10**8: bytes(5), 1000: struct.pack("<BfBH", 0, 1, 0, len(huge_frame)) + huge_frame}
    dither(0, slice(0, 1))
    tracemalloc.start()
    try:
        for count, body in bodies.items():
            with pytest.raises(PayloadError, match=r"cut short|too many"):
                joulefl.decode(sealed(struct.pack("<BII", 0xE1, count, 0) + body))
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
