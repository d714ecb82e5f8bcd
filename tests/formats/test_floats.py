import numpy as np
import pytest

from narrowcast.formats.format import Format

from float_types import TYPES, assert_same_bits, probes, sizes_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def rounded(text, values):
    return Format.parse(text).float_type.rounded(np.asarray(values, np.float32))


@pytest.mark.parametrize("name", TYPES)
def test_nearest_is_the_librarys_cast(name):
    values = probes(TYPES[name])
    assert_same_bits(rounded(name, values), values.astype(TYPES[name]).astype(np.float32))
    assert np.isnan(rounded(name, np.nan))


@pytest.mark.parametrize("name", TYPES)
def test_saturation_is_a_clip_before_the_cast(name):
    values, largest = probes(TYPES[name]), sizes_of(TYPES[name])[-1]
    wanted = np.clip(values, -largest, largest).astype(TYPES[name]).astype(np.float32)
    assert_same_bits(rounded(f"{name}/sat", values), wanted)


@pytest.mark.parametrize("name", TYPES)
def test_toward_zero_takes_the_value_below(name):
    values, sizes = probes(TYPES[name]), sizes_of(TYPES[name])
    below = np.where(np.isinf(values), np.inf, sizes[np.searchsorted(sizes, np.abs(values), "right") - 1])
    assert_same_bits(rounded(f"{name}/rtz", values), np.copysign(below, values).astype(TYPES[name]).astype(np.float32))


@pytest.mark.parametrize("name", TYPES)
def test_stochastic_rounding_picks_a_neighbour(name):
    values, sizes = probes(TYPES[name]), sizes_of(TYPES[name])
    values = values[np.abs(values) <= sizes[-1]]
    below, above = sizes[np.searchsorted(sizes, abs(values), "right") - 1], sizes[np.searchsorted(sizes, abs(values))]
    got = rounded(f"{name}/sr1", values)
    assert ((got == np.copysign(below, values)) | (got == np.copysign(above, values))).all()


@pytest.mark.parametrize("share", [0.01, 0.25, 0.5, 0.9])
def test_stochastic_rounding_is_unbiased_and_follows_its_seed(share):
    values = np.full(100_000, 1 + share / 8)
    first, again, other = (rounded(f"e4m3/sr{seed}", values) > 1 for seed in (1, 1, 2))
    assert first.mean() == pytest.approx(share, abs=4 * np.sqrt(share * (1 - share) / values.size))
    np.testing.assert_array_equal(first, again)
    for unrelated in (other, np.roll(first, 1)):
        assert abs(np.corrcoef(first, unrelated)[0, 1]) < 0.02


def test_types_that_no_library_has():
    codes = np.random.default_rng(0).integers(0x7F000000, size=50_000, dtype=np.uint32)
    codes[::2] = codes[::2] & 0xFFFFE000 | 0x1000  # ties
    wanted = (codes + 0xFFF + (codes >> 13 & 1)) & 0xFFFFE000
    assert_same_bits(rounded("tf32", codes.view(np.float32)), wanted.view(np.float32))
    worked = {1 + 1 / 128: 1, 1 + 3 / 128: 1 + 2 / 64, 65279: 65024, 65280: np.inf, 2**-20: 2**-20, 2**-21: 0}
    assert rounded("e5m6", list(worked)).tolist() == list(worked.values())
