import math
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpicluster.base import units
from mpicluster.base.units import GIB, MIB
from mpicluster.errors import InvalidRequest

SECONDS = st.integers(1, 10 * units.YEAR)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GB", 24 * 10**9),
        ("24 GiB", 24 * GIB),
        ("24g", 24 * GIB),
        ("24Gi", 24 * GIB),
        ("1.5T", 1536 * GIB),
        (" .5G ", 512 * MIB),
        (f"{10 / 3}M", 3495254),
    ],
)
def test_memory_is_binary_as_in_slurm_unless_it_is_written_as_in_dask(text, size):
    assert units.parse_memory(text) == size


@pytest.mark.parametrize("value", [16, 16e9, "16", "G", "-1G", "1,5G", "16 gigs", "", True, "1e3G"])
def test_memory_needs_a_number_and_a_unit(value):
    with pytest.raises(InvalidRequest, match='with a unit, such as "16G"'):
        units.parse_memory(value)


@pytest.mark.parametrize("value", [0, "0", "0G"])
def test_slurms_zero_for_all_memory_is_pointed_to_our_way(value):
    with pytest.raises(InvalidRequest, match="leave it out"):
        units.parse_memory(value)


@given(st.integers(1, 10**9), st.sampled_from(["K", "KB", "M", "MB", "G", "GB", "GiB"]))
def test_a_request_in_mebibytes_is_the_least_that_covers_the_memory(thousandths, unit):
    scale = (1000 if unit in ("KB", "MB", "GB") else 1024) ** ("KMG".index(unit[0]) + 1)
    asked = units.mebibytes(units.parse_memory(f"{thousandths / 1000:.3f}{unit}"))
    assert (asked - 1) * MIB * 1000 < thousandths * scale <= asked * MIB * 1000


@given(st.integers(MIB, 2**50))
def test_memory_as_shown_can_be_typed_back(size):
    assert units.parse_memory(units.format_memory(size)) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(value, 5400) for value in (90, "90", 90.0, np.int64(90), "90m", "1.5h", "1h 30min")],
        *[(value, 5400) for value in ("90:00", "1:30:00", "0-1:30", np.timedelta64(90, "m"))],
        ("1:30", 90),
        ("2-00", 172800),
        ("1-2:03:04", 93784),
        ("1.1h", 3960),
        (timedelta(milliseconds=1), 1),
    ],
)
def test_walltime_takes_slurms_forms_and_units(value, seconds):
    assert units.parse_walltime(value) == seconds


@given(SECONDS)
def test_every_way_to_write_a_time_agrees(seconds):
    days, rest = divmod(seconds, 86400)
    forms = [units.format_hms(seconds), f"{days}-{units.format_hms(rest)}", f"{days}d {rest}s"]
    for form in (*forms, timedelta(seconds=seconds)):
        assert units.parse_walltime(form) == units.parse_duration(form) == seconds
    assert units.parse_walltime(units.format_clock(seconds)) == seconds


@pytest.mark.parametrize(
    "value",
    [0, -5, "00:00:00", "1:2:3:4", "soon", "2 weeks", True, math.inf, math.nan, timedelta.max],
)
def test_a_walltime_that_is_none_of_those_is_refused(value):
    with pytest.raises(InvalidRequest):
        units.parse_walltime(value)


@pytest.mark.parametrize("value", [15, "15", "15:00"])
def test_a_duration_that_could_be_seconds_or_minutes_is_refused(value):
    with pytest.raises(InvalidRequest, match="with a unit"):
        units.parse_duration(value)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(None, math.inf), (0, 0), ("0s", 0), ("5", 5), (np.float32(0.5), 0.5), ("500ms", 0.5)],
)
def test_a_bare_timeout_is_seconds(value, seconds):
    assert units.parse_timeout(value) == seconds


@pytest.mark.parametrize("value", [True, math.nan, "later"])
def test_a_timeout_that_is_no_time_is_refused(value):
    with pytest.raises(InvalidRequest):
        units.parse_timeout(value)


@given(st.text("0123456789.:- dhmsGiBe\n\u0663\xb2", max_size=12) | st.floats() | st.integers())
def test_anything_gives_a_positive_amount_or_our_error(value):
    for parse in (units.parse_memory, units.parse_walltime, units.parse_duration):
        with suppress(InvalidRequest):
            assert 0 < parse(value) < math.inf
