"""The next-item example, and its reading of users' events."""

import subprocess
import sys

import numpy as np
import pytest

from sparse_nnx.examples import data, next_item
from tests.helpers import ROOT


@pytest.mark.parametrize(
    "content",
    [
        "user,item,timestamp\na,x,30\na,y,4\nb,x,5\n",
        "\ufeffDate;Movie;Shop;User\r\n2020-03-01;x;1;a\r\n2019-12-31 "
        "10:00;y;1;a\r\n2020-01-01T00:00Z;x;2;b\r\n",
        "a::x::5::1700000030\na::y::1::1700000004\nb::x::3::1700000005\n",
        "a\tx\t2020-03-01\na\ty\t2019-01-01\nb\tx\t2020-01-01\n",
        "user_id,item_id,created_at\na,x,2020-03-01\na,y,2019-01-01\nb,x,2020-01-01\n",
        "user_id,item_id,rating,timestamp_ms\na,x,1,30\na,y,2,4\nb,x,3,5\n",
        "a,y,5\nb,x,1\na,x,3\na,y,2\n",
    ],
)
def test_events_come_in_order_of_time(tmp_path, content):
    (tmp_path / "e.txt").write_bytes(content.encode())
    assert data.events(tmp_path / "e.txt")[["user", "item"]].to_numpy().tolist() == [
        ["a", "y"],
        ["b", "x"],
        ["a", "x"],
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        ("user,item,time\na,x,1\na,y,\nb,x,2\n", "line 3.*time is missing"),
        ("user,item,date\na,x,03/04/2020\n", "line 2.*written as 2020-12-31"),
        ("user,item,date\na,x,3 Apr 2020\n", "line 2.*times as numbers or as 2020-12-31"),
        ("user,item,date,time\na,x,2020-01-01,10:00\n", "two columns for the time"),
        ("user,item,watch_time,ts\na,x,3,1700000000\n", "two columns for the time"),
        ("user,item,when\na,x,2020-01-01\n", "'when' seems to hold times"),
        ("id,user_id,game_id,timestamp\n1,7,55,1700000900\n", "line 1 names only the user"),
    ],
)
def test_unclear_times_name_the_line(tmp_path, content, message):
    (tmp_path / "e.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        data.events(tmp_path / "e.txt")


def test_the_split_the_baseline_and_the_measures():
    users, keys = np.array([0, 1, 0, 0, 1, 1, 2, 0, 1]), np.array([5, 6, 6, 7, 8, 9, 5, 8, 3])
    histories, targets = next_item.split(users, keys)
    assert [x.tolist() for x in histories] == [[5, 6, 7], [6, 8, 9]] and targets.tolist() == [8, 3]
    assert next_item.split(users, keys, validates=True)[1].tolist() == [7, 9]
    assert next_item.most_popular(histories, 3).tolist() == [[8, 9, -1], [5, 7, -1]]
    assert next_item.recall_and_ndcg(np.array([[1, 2, 8], [4, 5, 6]]), targets) == (0.5, 0.25)


@pytest.mark.once
def test_the_command_learns_a_cycle(tmp_path):
    """Each user walks along one ring of items, so the next one is certain."""
    lines = [f"u{user},i{(user + t) % 100},{t}" for user in range(128) for t in range(12)]
    (tmp_path / "e.csv").write_text("\n".join(["user,item,time", *lines]))
    command = [
        sys.executable,
        "-m",
        "sparse_nnx.examples.next_item",
        "--events",
        tmp_path / "e.csv",
        "--epochs",
        "10",
    ]
    output = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=True
    ).stdout
    ours, *_, baseline = output.split("Recall@10: ")[1].split(")")[0].split()
    assert float(ours) > 0.9 and float(baseline) < 0.3
