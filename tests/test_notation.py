import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from notation import BitsPerSecond, PerSecond, Seconds, Share


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Seconds, "1.5 ms", 0.0015),
        (Seconds, "2m", 120),
        (Seconds, "10H", 36000),
        (PerSecond, "30 / s", 30),
        (PerSecond, "1/h", 1 / 3600),
        (BitsPerSecond, "100Mbit", 1e8),
        (BitsPerSecond, "1 Gbps", 1e9),
        (Share, "10 %", 0.1),
    ],
)
def test_quantities_are_read_in_their_unit(kind, text, value):
    assert TypeAdapter(kind).validate_python(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Seconds, 3),
        (Seconds, "30"),
        (Seconds, "-1s"),
        (Seconds, "1,5s"),
        (Seconds, "30/s"),
        (Share, 0.1),
        (Share, "101%"),
        (BitsPerSecond, "100MBps"),
    ],
)
def test_a_missing_or_wrong_unit_is_refused(kind, text):
    with pytest.raises(ValidationError):
        TypeAdapter(kind).validate_python(text)


@given(st.sampled_from([Seconds, PerSecond]), st.floats(0, 1e9))
def test_a_written_quantity_reads_back_exactly(kind, value):
    adapter = TypeAdapter(kind)
    assert adapter.validate_python(adapter.dump_python(value, mode="json")) == value
