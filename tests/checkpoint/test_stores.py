"""Checkpoints, deltas and batches in buckets: in memory, and with --s3 on a real server.

Run as a script, this file is the process that is killed while it saves.
"""

import concurrent.futures
import contextlib
import os
import random
import select
import signal
import sys
import threading
import time
import uuid

import jax
import numpy as np
import obstore.store
import pytest

import sparse_nnx as snx
from sparse_nnx._stores import ObjectPath
from sparse_nnx.checkpoint import files, packs
from tests.checkpoint import s3_server
from tests.checkpoint.test_processes import finish, free_port, fresh, start, steps
from tests.data import test_batches, test_hosts
from tests.helpers import ROOT, assert_close, contents, feature, init

on_the_server = pytest.mark.parametrize(
    "url", [pytest.param("s3", marks=pytest.mark.s3)], indirect=True
)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with s3_server.server(tmp_path_factory.mktemp("s3")) as address:
        yield address


@pytest.fixture(params=["gs", pytest.param("s3", marks=pytest.mark.s3)])
def url(request, monkeypatch):
    """A new prefix, whose name has characters that a URL would escape."""
    for name in [x for x in os.environ if x.startswith("AWS_")]:
        monkeypatch.delenv(name)
    if request.param == "s3":
        for name, value in s3_server.environment(request.getfixturevalue("endpoint")).items():
            monkeypatch.setenv(name, value)
    else:
        store = obstore.store.MemoryStore()
        monkeypatch.setattr(obstore.store, "from_url", lambda *_, **__: store)
    return f"{request.param}://{s3_server.BUCKET}/{uuid.uuid4().hex}/é 100%#1"


def objects(url):
    return sorted(x.name for x in ObjectPath.parse(url).descendants())


def upload(folder, url):
    for file in filter(lambda x: x.is_file(), folder.rglob("*")):
        (ObjectPath.parse(url) / str(file.relative_to(folder))).write(file.read_bytes())


def numbered(number):
    return {"number": number, **{f"w{i}": np.full(1000, number, np.float32) for i in range(8)}}


def restored_number(url):
    found = snx.restore(url, numbered(-1))
    assert_close(found, numbered(found["number"]), 0)
    return found["number"]


@pytest.fixture
def unpacked(monkeypatch):
    monkeypatch.setattr(packs, "SMALL_PART_BYTES", 0)


def test_a_daily_loop(url, tmp_path):
    both, served, at = fresh(True), fresh()[0], 0
    for day in range(2):
        snx.save(f"{url}/run", both := steps(both, [day]))
        assert_close(contents(*snx.restore(f"{url}/run/", fresh(True))), contents(*both), 0)
        snx.save_delta(f"{url}/delta", *both, since=at)
        served, at = snx.apply_delta(f"{url}/delta", served, at=at)
    assert len(objects(f"{url}/run")) == len(objects(f"{url}/delta")) == 2
    frozen = jax.eval_shape(lambda: init(feature("t", 53, 6, None))[0])
    mapped = snx.restore(f"{url}/run", frozen, mapped=tmp_path)
    grown = snx.restore(f"{url}/run", init(feature("t", 60, 6))[0], strict=False)
    for copy in served, mapped, grown:
        assert_close(copy.get_table("t")[:53], both[0].get_table("t"), 0)


def test_a_save_deletes_an_older_format_and_nothing_else(url):
    upload(ROOT / "tests" / "checkpoints" / "v3", url)
    assert snx.restore(url, {"epoch": 0}) == {"epoch": 7}
    mine = ["data-1/notes.txt", "data-2/0-0", "readme"]
    for name in mine:
        (ObjectPath.parse(url) / name).write(b"mine")
    snx.save(url, numbered(1))
    assert set(objects(url)) > set(mine) and len(objects(url)) == len(mine) + 2
    with pytest.raises(FileExistsError, match="new or empty"):
        snx.save(f"{url}/data-2", numbered(1))
    with pytest.raises(FileNotFoundError, match="No checkpoint at"):
        restored_number(f"{url}/other")


def test_a_slow_save_is_overtaken_and_harms_nothing(url, monkeypatch):
    uploading, may_go_on, write = threading.Event(), threading.Event(), files.write_file

    def slowly(*args):
        if not uploading.is_set():
            uploading.set()
            may_go_on.wait(60)
        write(*args)

    snx.save(url, numbered(0))
    monkeypatch.setattr(files, "write_file", slowly)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        slow = pool.submit(snx.save, url, numbered(1))
        uploading.wait(60)
        snx.save(url, numbered(2))
        may_go_on.set()
        with pytest.raises(RuntimeError, match="Another job saved"):
            slow.result()
    assert restored_number(url) == 2 and len(objects(url)) == 2


def test_overlapping_saves(url, unpacked, request):
    is_brief = url.startswith("s3:") and not request.config.getoption("--exhaustive")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for pair in range(10 if is_brief else 50):  # On the server, a pair takes seconds.
            saves = {i: pool.submit(snx.save, url, numbered(i)) for i in (2 * pair, 2 * pair + 1)}
            errors = {i: save.exception() for i, save in saves.items()}
            assert all(x is None or "Another job" in str(x) for x in errors.values()), errors
            assert errors[restored_number(url)] is None
    assert len(objects(url)) == 9


def test_a_failed_save_leaves_nothing(url, unpacked, monkeypatch):
    def failing(path, *chunks, write=files.write_file):
        write(path, *chunks)
        if path.name == "5-0":
            raise OSError("The network is down")

    snx.save(url, numbered(0))
    before = objects(url)
    monkeypatch.setattr(files, "write_file", failing)
    with pytest.raises(OSError, match="network"):
        snx.save(url, numbered(1))
    assert objects(url) == before and restored_number(url) == 0


def test_a_store_that_ignores_conditions_is_refused(url, monkeypatch):
    monkeypatch.setattr(ObjectPath, "replace_version", lambda self, _, data: self.write(data))
    with pytest.raises(OSError, match="ignores conditional writes"):
        snx.save(url, numbered(0))
    assert not objects(url)


def test_other_urls_are_refused():
    with pytest.raises(ValueError, match="not in a bucket on s3://"):
        snx.save("hdfs://cluster/run", {})


def test_reading_batches(url, tmp_path):
    upload(test_batches.write_files(tmp_path), url)
    data = snx.batches(url, test_batches.FEATURES, **test_batches.OPTIONS)
    assert test_batches.all_rows(data) == list(range(test_batches.ROWS))
    (ObjectPath.parse(url) / "a.csv").write(b"age\n3\n")
    [(inputs, _, _)] = snx.batches(f"{url}/a.csv", [feature("age")], batch_size=1)
    assert inputs["age"].tolist() == [3]


@on_the_server
def test_two_hosts(url, tmp_path):
    upload(test_batches.write_files(tmp_path), f"{url}/days")
    test_hosts.check_two_hosts(f"{url}/days", tmp_path)
    port = free_port()
    finish(*(start("train_and_ship", rank, port, f"{url}/run") for rank in range(2)))
    both = snx.restore(f"{url}/run", {"both": fresh(True)})["both"]
    assert_close(contents(*both), contents(*steps(fresh(True), range(3))))
    assert len(objects(f"{url}/run")) == len(objects(f"{url}/run-delta")) == 3


@on_the_server
def test_a_network_that_drops_requests(url, endpoint, monkeypatch):
    with s3_server.flaky_proxy(endpoint) as (flaky, faults):
        for number in range(20):
            monkeypatch.setenv("AWS_ENDPOINT_URL", flaky)
            snx.save(url, numbered(number))
            assert restored_number(url) == number
    assert set(faults) == {None, "503", "before", "after", "midway"}


@on_the_server
def test_wrong_credentials_are_named(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(OSError, match="credentials"):
        snx.save(url, {})


def kill_saves(url, count):
    """Forks a process that keeps saving, kills it at some moment, and restores in another."""

    def in_a_child(work):
        if child := os.fork():
            return child
        signal.alarm(60)
        with contextlib.suppress(Exception):
            work()
            os._exit(0)
        os._exit(1)

    def save_for_ever():
        for number in range(10**6):
            snx.save(url, numbered(number))
            if not number:
                os.write(saving, b"1")

    packs.SMALL_PART_BYTES, (started, saving), rng = 0, os.pipe(), random.Random(0)
    for _ in range(int(count)):
        child = in_a_child(save_for_ever)
        assert select.select([started], [], [], 20)[0] and os.read(started, 1)
        time.sleep(0.1 * rng.random())
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert os.waitpid(in_a_child(lambda: restored_number(url)), 0)[1] == 0


@on_the_server
def test_killed_saves(url):
    snx.save(url, numbered(0))
    (ObjectPath.parse(url) / "data-1/0-0").write(b"mine")
    finish(start(url, 50, module=__name__))
    snx.save(url, numbered(7))
    left = [name for name in objects(url) if not name.endswith(".journal")]
    assert restored_number(url) == 7 and "data-1/0-0" in left and len(left) == 3


if __name__ == "__main__":
    signal.alarm(230)
    kill_saves(*sys.argv[1:])
