"""Tests that need real processes. Run as a script, this file is those processes."""

import os
import pathlib
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[2]


def start(*args):
    command = [sys.executable, "-m", "tests.checkpoint.test_processes", *map(str, args)]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes, expected=0):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=240)
            assert process.returncode == expected, output
    finally:
        for process in processes:
            process.kill()


def fresh(**options):
    from tests.helpers import ADAM, feature, init

    return init(feature("t", 53, 6, ADAM, max_ids_per_partition=2), **options)


def steps(both, seeds, place=lambda x: x):
    from tests.helpers import normal, random_ids, train

    for seed in seeds:
        both = train(
            *both,
            {"t": place(random_ids(55, 8, 3, seed=seed))},
            {"t": place(normal(8, 6, seed=seed))},
        )[:2]
    return both


def host(rank, port, folder):
    import jax

    address, rank = f"127.0.0.1:{port}", int(rank)
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    import sparse_nnx as snx

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))

    def own_half(x):
        return jax.make_array_from_process_local_data(
            jax.NamedSharding(mesh, jax.P("x")), np.split(x, 2)[rank]
        )

    for seeds in ([0], [1, 2]):
        tree = {"both": fresh(mesh=mesh), "dense": jax.numpy.arange(3.0)}
        tree = snx.restore(folder, tree) if seeds[0] else tree
        snx.save(folder, tree | {"both": steps(tree["both"], seeds, own_half)})


def dying_writer(folder):
    import sparse_nnx as snx
    from sparse_nnx.checkpoint import storage, writing

    def write_and_die(*args, write=storage.write_piece):
        write(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    storage.write_piece, writing._PIECE_BYTES = write_and_die, 1
    snx.save(folder, fresh())


def test_two_hosts_equal_one_and_it_resumes_from_them(tmp_path):
    import sparse_nnx as snx
    from tests.helpers import assert_close, contents

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(start("host", rank, port, tmp_path) for rank in range(2)))
    restored = snx.restore(tmp_path, {"both": fresh(), "dense": np.zeros(3, np.float32)})
    assert restored["dense"].tolist() == [0, 1, 2]
    assert_close(contents(*steps(restored["both"], [3])), contents(*steps(fresh(), range(4))))


@pytest.mark.once
def test_a_killed_writer_leaves_the_earlier_checkpoint(tmp_path):
    import sparse_nnx as snx
    from tests.helpers import assert_close, contents

    snx.save(tmp_path, earlier := steps(fresh(), range(2)))
    finish(start("dying_writer", tmp_path), expected=-signal.SIGKILL)
    assert (tmp_path / "data-2" / "0").exists()
    assert_close(contents(*snx.restore(tmp_path, fresh())), contents(*earlier), 0)
    snx.save(tmp_path, earlier)
    assert [x.name for x in tmp_path.glob("data-*")] == ["data-3"]


if __name__ == "__main__":
    signal.alarm(300)
    globals()[sys.argv[1]](*sys.argv[2:])
