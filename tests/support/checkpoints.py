"""A checkpoint file's records, as they lie on disk."""

from tritune.coordinator.checkpoint import log, records


def scan_file(path):
    """Returns what the scan found, and each record's bytes by their offset."""
    payloads = {}
    with path.open("rb") as file:
        return log.scan(file, lambda payload, offset: payloads.update({offset: payload})), payloads


def records_in(path):
    found, payloads = scan_file(path)
    return found, list(map(records.unpack, payloads.values()))
