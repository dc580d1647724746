"""A checkpoint shares its directory with users' files, with readers and with other writers."""

import concurrent.futures
import contextlib
import errno
import os
import pathlib
import shutil

import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx.checkpoint import files, locks
from tests.helpers import ROOT


def everything(folder):
    return {str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file()}


@pytest.mark.parametrize("fixture", ["v1", "v2"])
def test_a_save_deletes_the_old_checkpoint_and_nothing_else(tmp_path, fixture):
    folder = shutil.copytree(ROOT / "tests" / "checkpoints" / fixture, tmp_path / "run")
    old = everything(folder) - {"manifest.json"}
    shutil.copytree(folder / "data-1", folder / "data-7")  # A user's backup.
    for name in ["data-20260101/clicks.csv", "data-1/notes.txt", "data-1/99-0", "data-2"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "manifest.json.new").write_text("mine")
    kept = everything(folder) - old
    for step in range(2):
        snx.save(folder, {"step": step})
    assert everything(folder) == kept and (folder / "manifest.json.new").read_text() == "mine"
    assert snx.restore(folder, {"step": 9}) == {"step": 1}


def test_a_linked_generation_is_not_followed(tmp_path):
    snx.save(tmp_path / "run", {"w": np.ones(2)})
    (tmp_path / "run" / "data-1").rename(tmp_path / "archive")
    (tmp_path / "run" / "data-1").symlink_to(tmp_path / "archive")
    snx.save(tmp_path / "run", {"w": np.zeros(2)})
    assert everything(tmp_path / "archive") == {"pack-0-0"}


@pytest.mark.parametrize("name", ["manifest.json", "manifest.json.new"])
def test_a_users_manifest_is_not_taken_for_ours(tmp_path, name):
    (tmp_path / name).write_text('{"needs": ["sparse_nnx"]}')
    (tmp_path / "data-1").mkdir()
    with pytest.raises(FileExistsError, match="new or empty directory"):
        snx.save(tmp_path, {"step": 1})
    assert everything(tmp_path) == {name} and "needs" in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x.replace(b'"value": 1', b'"value": 3'),
        lambda x: x.replace(b"sparse_nnx", b"sparse_nny"),
        lambda x: x.replace(b'"version": 4', b'"version": 5'),
        lambda x: x[:90],
        lambda x: bytes(len(x)),
        lambda x: b"",
    ],
)
def test_a_save_replaces_a_damaged_manifest_and_keeps_its_data(tmp_path, damage):
    snx.save(tmp_path, {"step": 1, "w": np.ones(2)})
    manifest = tmp_path / "manifest.json"
    manifest.write_bytes(damaged := damage(manifest.read_bytes()))
    snx.save(tmp_path, {"step": 2})
    assert snx.restore(tmp_path, {"step": 0}) == {"step": 2}
    assert [x.read_bytes() for x in tmp_path.glob("*.damaged-*")] == [damaged]
    assert (tmp_path / "data-1" / "pack-0-0").exists()


def test_a_newer_checkpoint_is_not_replaced(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", files.VERSION + 1)
        snx.save(tmp_path, {"step": 1})
    with pytest.raises(FileExistsError, match="newer release"):
        snx.save(tmp_path, {"step": 2})


@pytest.mark.parametrize("writers, has_locks", [(1, True), (1, False), (2, True)])
def test_restores_that_overlap_saves_get_one_of_them(tmp_path, monkeypatch, writers, has_locks):
    def tree(number):
        table = snx.Embed.from_weights(np.full((50, 4), number), optimizer=None)
        return {"table": table, "w": np.full(3, number), "number": number}

    if not has_locks:
        monkeypatch.setattr(locks, "_lock", lambda *_: contextlib.nullcontext(True))
    snx.save(tmp_path, like := tree(0))
    with concurrent.futures.ThreadPoolExecutor(writers) as pool:
        saves = [pool.submit(lambda i: snx.save(tmp_path, tree(i)), i) for i in range(200)]
        for _ in range(200):
            found = snx.restore(tmp_path, like)
            assert {*np.ravel(found["table"].get_table()), *found["w"]} == {found["number"]}
        assert [save.result() for save in saves] == [None] * 200
    snx.save(tmp_path, like)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("path", ["/hf/run", "/az/run", "/s3/run", "/gs/run"])
def test_local_paths_stay_local(path):
    assert files.directory(path) == files.directory(pathlib.Path(path)) == pathlib.Path(path)


def test_a_url_that_pathlib_has_cut_is_refused():
    with pytest.raises(ValueError, match="Pass it as a string"):
        snx.save(pathlib.Path("gs://bucket/run"), {})


def test_a_store_without_rename_is_refused_before_any_part_is_written(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pathlib.Path, "replace", unsupported)
    with pytest.raises(OSError, match="can't rename: save to the store's URL"):
        snx.save(tmp_path, {"w": np.ones(2)})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "file, spoil, message",
    [
        ("manifest.json", lambda x: os.truncate(x, 8 << 30), "above the limit"),
        ("manifest.json", lambda x: x.write_text("[" * 100_000), "nested more than 64"),
        ("data-1/pack-0-0", lambda x: os.truncate(x, 1 << 40), "too long"),
    ],
)
def test_files_past_their_limits_are_refused_unread(tmp_path, file, spoil, message):
    snx.save(tmp_path, tree := {"w": np.ones(2)})
    spoil(tmp_path / file)
    with pytest.raises(ValueError, match=message):
        snx.restore(tmp_path, tree)
    (tmp_path / file).unlink()
