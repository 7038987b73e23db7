"""Files of states, against the safetensors library."""

import numpy as np
import pytest
import safetensors.numpy

from joulefl.core.files import write_atomically
from joulefl.core.state import checksum_matches, with_checksum


def test_the_library_reads_every_type_and_shape_as_it_was(tmp_path):
    kinds = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ">f4", "c8"]
    arrays = {kind: np.arange(3).astype(kind) for kind in kinds}
    table = np.arange(6.0).reshape(2, 3)
    arrays |= {"scalar": np.array(7), "empty": np.zeros((0, 4)), "transposed": table.T, 'é"': table[0, ::2]}
    write_atomically(path := tmp_path / "file", with_checksum(arrays))
    read = safetensors.numpy.load_file(path)
    assert checksum_matches(path) and read.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(read[name], array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_an_array_that_could_not_be_read_back_is_refused():
    with pytest.raises(TypeError, match="names is an array of <U1"):
        with_checksum({"names": np.array(["a"])})
