import contextlib
import errno
import os

import msgpack
import pytest
from hypothesis import given
from msgspec.structs import replace

from tests.support.checkpoints import scan_file
from tests.support.simulated import write_checkpoint
from tests.support.strategies import damaged
from tritune.common.errors import InputError, RunError
from tritune.common.outcome import Evidence
from tritune.coordinator.checkpoint import contents, log, records
from tritune.coordinator.checkpoint.contents import Checkpoint

PAYLOADS = [b"first", b"", b"third" * 9, b"last"]
WHOLE = log.header() + b"".join(map(log.frame, PAYLOADS))


def scan(folder, data):
    (folder / log.FILE_NAME).write_bytes(data)
    found, taken = scan_file(folder / log.FILE_NAME)
    assert all(data[offset : offset + len(payload)] == payload for offset, payload in taken.items())
    return found, list(taken.values())


def writer(folder, warn):
    return log.Writer(folder, lambda path: scan_file(path)[0], warn)


def test_cut_at_any_byte_it_opens_with_every_whole_record_and_takes_more(tmp_path):
    ends = [len(log.header() + b"".join(map(log.frame, PAYLOADS[: count + 1]))) for count in range(len(PAYLOADS))]
    for length in range(len(WHOLE) + 1):
        expected = PAYLOADS[: sum(end <= length for end in ends)]
        found, taken = scan(tmp_path, WHOLE[:length])
        assert (taken, found.damaged_bytes) == (expected, 0)
        with contextlib.closing(writer(tmp_path, pytest.fail)) as opened:
            opened.append([b"new"])
        assert scan(tmp_path, opened.path.read_bytes())[1] == [*expected, b"new"]


def test_any_flipped_bit_is_reported_and_costs_one_record_at_most(tmp_path):
    for position in range(len(WHOLE)):
        found, taken = scan(tmp_path, WHOLE[:position] + bytes([WHOLE[position] ^ 0x10]) + WHOLE[position + 1 :])
        assert found.damaged_bytes and len(taken) >= len(PAYLOADS) - 1 and set(taken) <= set(PAYLOADS), position


def test_a_damaged_file_is_kept_beside_the_mended_one(tmp_path):
    broken = WHOLE.replace(b"thirdthird", b"THIRDthird", 1)
    scan(tmp_path, broken)
    warnings = []
    writer(tmp_path, warnings.append).close()
    assert "is damaged" in warnings[0]
    assert (tmp_path / f"{log.FILE_NAME}.damaged-1").read_bytes() == broken
    assert scan(tmp_path, (tmp_path / log.FILE_NAME).read_bytes())[1] == [b"first", b"", b"last"]


@pytest.mark.parametrize(
    ("data", "message"), [(log.header(2) + b"x", "Upgrade"), (b"some other file of the user's", "not a tritune")]
)
def test_a_newer_format_and_a_foreign_file_are_refused_untouched(tmp_path, data, message):
    (tmp_path / log.FILE_NAME).write_bytes(data)
    with pytest.raises(InputError, match=message):
        Checkpoint(tmp_path, print)
    assert (tmp_path / log.FILE_NAME).read_bytes() == data


def test_a_second_writer_is_refused_but_a_reader_is_not(tmp_path):
    with contextlib.closing(Checkpoint(write_checkpoint(tmp_path), print)):
        with pytest.raises(InputError, match=f"Process {os.getpid()} .* is writing"):
            Checkpoint(tmp_path, print)
        assert len(contents.read(tmp_path, print).measurements) == 24


def test_the_point_in_hand_is_saved_from_the_reserve_when_the_disk_fills(tmp_path, monkeypatch):
    checkpoint, write = Checkpoint(write_checkpoint(tmp_path), print), os.write

    def cramped(file, data):
        if (tmp_path / ".reserve").exists():
            write(file, data[:7])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "write", cramped)
        checkpoint.save([replace(next(iter(checkpoint.measurements.values())), key="in hand")])
    assert "in hand" in contents.read(tmp_path, pytest.fail).measurements


def test_records_are_plain_msgpack_and_unknown_ones_are_passed_over(tmp_path):
    path = write_checkpoint(tmp_path) / log.FILE_NAME
    payloads = list(scan_file(path)[1].values())
    last = msgpack.unpackb(payloads[-1], strict_map_key=False)
    later = [{"type": "from_the_future"}, last | {"key": "extra", "new_field": 1}]
    path.write_bytes(path.read_bytes() + b"".join(log.frame(msgpack.packb(record)) for record in later))
    assert len(contents.read(tmp_path, pytest.fail).measurements) == 25


@given(data=damaged(WHOLE))
def test_any_file_gives_whole_records_or_a_clear_error(tmp_path, data):
    try:
        assert set(scan(tmp_path, data)[1]) <= set(PAYLOADS)
        assert not contents.read(tmp_path, lambda _: None).measurements
    except InputError as error:
        assert "checkpoint" in str(error)


def test_samples_stay_on_disk_and_are_found_after_the_file_was_mended(tmp_path):
    with contextlib.closing(Checkpoint(write_checkpoint(tmp_path), print)) as checkpoint:
        first, evidence = next(iter(checkpoint.measurements.values())), Evidence(("perf_analyzer -m m",), (), 1.5)
        checkpoint.save([replace(first, key="sampled", packed_evidence=records.pack(evidence))])
    data = bytearray((path := tmp_path / log.FILE_NAME).read_bytes())
    data[len(data) // 2] ^= 0x10
    path.write_bytes(data)
    reader = contents.read(tmp_path, print)
    with contextlib.closing(Checkpoint(tmp_path, print)) as mended:
        assert path.stat().st_size < len(data)
        for measurements in (reader.measurements, mended.measurements):
            assert not measurements["sampled"].packed_evidence
            assert measurements.evidence(measurements["sampled"]) == evidence
            assert measurements["sampled"].outcome == first.outcome


def test_a_checkpoint_that_is_overwritten_under_a_reader_gives_no_other_measurement(tmp_path):
    reader = contents.read(write_checkpoint(tmp_path), print)
    (tmp_path / log.FILE_NAME).write_bytes(WHOLE)
    with pytest.raises(RunError, match="was overwritten"):
        list(reader.measurements.values())
