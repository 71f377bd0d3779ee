"""Logs that are read in blocks, in part, or not at all for their size."""

import gzip

import numpy as np
import pytest

from notation import InputError
from tests.traffic.readers.logs.samples import (
    EPOCH,
    LOGS,
    OWN,
    A,
    assert_is_the_connection,
    log,
)
from traffic.readers import read, source
from traffic.readers.logs import rows


@pytest.mark.parametrize("name", ["argus", "zeek as JSON"])
def test_blocks_lose_no_row_and_keep_line_numbers(load, monkeypatch, name):
    monkeypatch.setattr(rows, "BLOCK", 777)
    monkeypatch.setattr(source, "MAX_RECORD", 500)
    assert_is_the_connection(load(log(name, 40)), 40)
    with pytest.raises(InputError, match=f'log0:{log(name, 41).count(chr(10))}: .* is "x"'):
        load(log(name, 40) + LOGS[name][1].replace("1.5", '"x"'))


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
def test_part_of_a_log_past_the_limits_can_be_read(load, monkeypatch, pack):
    starts = np.random.default_rng(0).permutation(200)
    text = pack(
        OWN + "".join(LOGS["testbed"][1].replace(str(EPOCH), str(EPOCH + n)).replace(A, f"10.0.0.{n}") for n in starts)
    )
    whole = load(text, begin=50, end=60)
    monkeypatch.setattr(rows, "BLOCK", 777)
    for limit, most in (("MAX_RECORD", 500), ("MAX_FLOWS", 20), ("MAX_ADDRESSES", 20)):
        monkeypatch.setattr(source, limit, most)
    with pytest.raises(InputError, match="`begin` and `end`"):
        load(text)
    part = load(text, begin=50, end=60)
    assert (part.epoch, part.flows["start"].tolist()) == (EPOCH, list(range(50, 60)))
    assert np.array_equal(part.flows, whole.flows) and part.addresses == whole.addresses
    assert part.skipped == whole.skipped == {"outside the time range": 190}
    with pytest.raises(InputError, match="no flow starts between"):
        load(text, begin=500)


@pytest.mark.parametrize(("limit", "most"), [("MAX_FLOWS", 3), ("MAX_ADDRESSES", 2)])
def test_limits_hold_exactly(load, monkeypatch, limit, most):
    monkeypatch.setattr(source, limit, most)
    assert len(load(log("testbed")).flows) == 3
    monkeypatch.setattr(source, limit, most - 1)
    with pytest.raises(InputError, match=f"more than {most - 1}"):
        load(log("testbed"))


def test_a_file_far_past_the_limit_is_refused_from_its_first_block(tmp_path):
    with (tmp_path / "huge").open("w") as file:
        file.write(log("testbed", 200_000))
        file.truncate(1 << 33)  # sparse; reading on would meet a line that is too long
    with pytest.raises(InputError, match=r"holds about [\d,]+ rows, and the limit is 10,000,000"):
        read([tmp_path / "huge"])
