import pytest

from spin.config import check_env_name, parse_duration, parse_size
from spin.errors import UsageError


def test_durations():
    expected = {"90": 90, "90s": 90, "15m": 900, "1.5h": 5400, "1h30m": 5400, "7d": 604800, "500ms": 0.5, "0": 0}
    assert {text: parse_duration(text) for text in expected} == expected


def test_sizes():
    expected = {"4096": 4096, "10B": 10, "64KB": 65536, "64 kib": 65536, "1.5G": 3 << 29}
    assert {text: parse_size(text) for text in expected} == expected


@pytest.mark.parametrize("parse", [parse_duration, parse_size, check_env_name])
@pytest.mark.parametrize("text", ["", "-1", "1e9", "1:30", "1,5", "5 parsecs", "A=b", "٣", "9" * 400])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(UsageError):
        parse(text)
