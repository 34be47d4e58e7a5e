import hashlib

import pytest

from tritune.agent.host.store import Store
from tritune.common.errors import RunError
from tritune.common.tree import File, Tree


def sha(data):
    return hashlib.sha256(data).hexdigest()


def put(store, *blobs, slot=0):
    wanted = store.reserve(slot, {sha(data): len(data) for data in blobs})
    for data in blobs:
        if sha(data) in wanted:
            store.write(sha(data), 0, data)
    return len(wanted)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", 1000)


def test_a_file_is_sent_once_and_a_broken_transfer_resumes(tmp_path, store):
    data = b"0123456789"
    store.reserve(0, {sha(data): 10})
    store.write(sha(data), 0, data[:4])
    restarted = Store(tmp_path / "store", 1000)
    assert restarted.reserve(0, {sha(data): 10}) == {sha(data): 4}
    restarted.write(sha(data), 4, data[4:])
    assert put(restarted, data) == 0


def test_wrong_content_is_not_admitted(store):
    store.reserve(0, {sha(b"right"): 5})
    with pytest.raises(RunError, match="changed"):
        store.write(sha(b"right"), 0, b"wrong")
    with pytest.raises(RunError, match="offered"):
        store.write(sha(b"other"), 0, b"other")
    assert put(store, b"right") == 1


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../out", "", "a//b", "a\0b", "."])
def test_no_name_leaves_the_folder(tmp_path, store, name):
    for tree in (Tree((File(name, sha(b"x"), 1),)), Tree((), (name,))):
        put(store, b"x", tree.encode())
        with pytest.raises(RunError, match="would leave"):
            store.lay_out(sha(tree.encode()), tmp_path / "model", set())
    with pytest.raises(RunError, match="not a SHA-256"):
        store.reserve(0, {name: 1})
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_the_oldest_that_is_not_in_use_is_evicted(store):
    held, old, recent, new = (bytes([index]) * 300 for index in range(4))
    put(store, held, slot=1)
    put(store, old), put(store, recent), put(store, new)
    assert (put(store, held, slot=1), put(store, recent), put(store, old)) == (0, 0, 1)
    with pytest.raises(RunError, match="--store-limit"):
        put(store, bytes(800))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_model_that_writes_to_a_file_changes_no_other(tmp_path, store, monkeypatch, is_large):
    monkeypatch.setattr("tritune.agent.host.store._SMALLEST_LINKED", 1 if is_large else 100)
    tree = Tree((File("a", sha(b"weights"), 7), File("b", sha(b"weights"), 7))).encode()
    put(store, b"weights", tree)
    for name, sent_again in (("first", is_large), ("second", False)):
        store.lay_out(sha(tree), tmp_path / name, set())
        assert (tmp_path / name / "a").read_bytes() == b"weights"
        (tmp_path / name / "a").write_bytes(b"spoiled")
        assert (tmp_path / name / "b").read_bytes() == b"weights" and put(store, b"weights", tree) == sent_again
