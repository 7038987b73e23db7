import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulefl.core.errors import InputError
from joulefl.core.loader import load_scenario
from joulefl.tasks.images import image_task
from joulefl.tasks.partition import split

IMAGES = np.random.default_rng(0).integers(256, size=(12, 28, 28), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 10


def write_idx(folder, spell=str, pack=bytes):
    for part in ("train", "t10k"):
        for kind, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / spell(f"{part}-{kind}-ubyte")).write_bytes(pack(header + array.tobytes()))


def load(folder, classes=(), dataset="mnist"):
    return image_task(dataset, folder, classes)


@pytest.mark.parametrize(
    ("spell", "pack"),
    [
        (str, bytes),
        (lambda name: f"{name}.gz", gzip.compress),
        (lambda name: f"{name}.gz", bytes),  # A browser unpacked it and kept the name.
        (lambda name: name.replace("-idx", ".idx").upper(), bytes),
    ],
)
def test_idx_files_load_however_they_were_saved(tmp_path, spell, pack):
    write_idx(tmp_path, spell, pack)
    images, labels = load(tmp_path).train[np.arange(12)]
    np.testing.assert_allclose(images[:, 0], IMAGES / 255, atol=1e-7)
    assert labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_or_missing_file_is_named(tmp_path, pack):
    write_idx(tmp_path, pack=pack)
    path = tmp_path / "t10k-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte: the file is truncated"):
        load(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match="has no t10k-images-idx3-ubyte"):
        load(tmp_path)


def test_a_subset_of_classes_is_numbered_by_position(tmp_path):
    write_idx(tmp_path)
    assert load(tmp_path, (7, 1)).train[np.arange(3)][1].tolist() == [1, 0, 1]


@pytest.mark.slow
def test_a_folder_without_cifar10_is_refused(tmp_path):
    with pytest.raises(InputError, match="could not read cifar10"):
        load(tmp_path, dataset="cifar10")


def test_the_shipped_test_sample_is_the_headline_test_set(shared_data):
    chosen = np.random.default_rng(0).permutation(10000)[:2000]
    whole, sample = load(shared_data / "mnist"), image_task()
    assert len(whole.train) == 60_000
    assert all(a.equal(b) for a, b in zip(whole.test[chosen], sample.test[np.arange(2000)], strict=True))


def shards(partition, count, size, seed=0, **task):
    settings = {"task": {"partition": partition, **task}, "devices.count": count}
    return split(load_scenario("mnist", settings, seed), size, lambda: np.arange(size) % 10)


@given(
    st.sampled_from(["iid", "dirichlet", "shards", "unequal"]),
    st.integers(1, 40),
    st.integers(50, 500),
    st.integers(0, 9),
)
def test_every_sample_is_in_exactly_one_place_and_no_shard_is_empty(partition, count, size, seed):
    parts = shards(partition, count, size, seed)
    assert sorted(np.concatenate([parts.validation, *parts.shards])) == list(range(size))
    assert len(parts.shards) == count
    assert min(map(len, parts.shards)) >= 1


def test_dirichlet_shares_have_the_variance_of_their_law():
    count, alpha, shares = 10, 0.3, []
    for seed in range(10):
        parts = shards("dirichlet", count, 20_000, seed, dirichlet_alpha=alpha).shards
        counts = np.array([np.bincount(shard % 10, minlength=10) for shard in parts])
        shares.append(counts / counts.sum(axis=0))
    assert np.var(shares) == pytest.approx((count - 1) / (count**2 * (count * alpha + 1)), rel=0.15)


def test_each_slice_of_a_shard_spans_at_most_two_classes():
    assert max(len(set(shard % 10)) for shard in shards("shards", 10, 5000).shards) <= 4
