"""The MovieLens example, and its reading of users' files."""

import subprocess
import sys

import numpy as np
import pytest

from sparse_nnx.examples import data, movielens
from sparse_nnx.examples.ratings_file import read_ratings
from tests.helpers import ROOT, assert_close

ROWS = [("1", "10", "4.5"), ("2", "10", "3"), ("1", "007", "0.5"), ("3", "7", "5")]
EXPECTED = [[user, item, float(rating)] for user, item, rating in ROWS]


def text(delimiter=",", header=None, rows=ROWS, end="\n"):
    return "".join(delimiter.join(row) + end for row in ([header] if header else []) + rows)


def read(tmp_path, content):
    (tmp_path / "r.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_ratings(tmp_path / "r.txt").to_numpy().tolist()


@pytest.mark.parametrize("delimiter", [",", "\t", ";", "::"])
@pytest.mark.parametrize(
    "header", [None, ("userId", "movieId", "rating"), ("Nutzer", "Film", "Note")]
)
@pytest.mark.parametrize("title", ["", "My ratings\n\n", "Ratings, May 1, 2020\n"])
def test_ordinary_files(tmp_path, delimiter, header, title):
    assert read(tmp_path, title + text(delimiter, header)) == EXPECTED
    assert (
        read(
            tmp_path, "\ufeff" + title + text(delimiter, header, end=f"\r\n{delimiter * 2}\r\n\r\n")
        )
        == EXPECTED
    )


@pytest.mark.parametrize(
    "content",
    [
        text(rows=[(*row, "2020-01-01 10:00") for row in ROWS]),
        text(
            header=("", "Rating", "Item ID", "User ID"),
            rows=[(str(i), *row[::-1]) for i, row in enumerate(ROWS)],
        ),
        text(";").replace(".", ","),
        text(header=("time", "rating", "title", "user"), rows=[("9", *x[::-1]) for x in ROWS]),
        text(", ", rows=[tuple(f'"{x}"' for x in row) for row in ROWS]),
        text("\t").encode("utf-16"),
        text(end=",\r").rstrip(),
        "sep=;\n" + text(";"),
        text().replace("1,10,", "1.0,10.0,"),
    ],
)
def test_other_spellings(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


def test_a_quoted_title_may_hold_a_line_break(tmp_path):
    assert read(tmp_path, 'a,"Film\r\n3",4\r\nb,x,5') == [["a", "Film\n3", 4], ["b", "x", 5]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_encodings(tmp_path, encoding):
    assert read(tmp_path, "Zoë,Amélie,4\n".encode(encoding)) == [["Zoë", "Amélie", 4]]


def test_digits_of_other_scripts(tmp_path):
    content = "a\tx\t\uff13\uff0e\uff15\nb\ty\t\u0664\n".encode()
    assert read(tmp_path, content) == [["a", "x", 3.5], ["b", "y", 4]]


def test_an_unusual_first_rating_is_no_title(tmp_path):
    assert read(tmp_path, "zed,anthem,120\n1,31,2\n") == [["zed", "anthem", 120], ["1", "31", 2]]


def test_string_ids(tmp_path):
    content = 'Zoë,"Good, Bad",4\nbob,2001: A Space Odyssey,5\n'.encode("latin-1")
    assert read(tmp_path, content) == [["Zoë", "Good, Bad", 4], ["bob", "2001: A Space Odyssey", 5]]


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "empty"),
        (b"PK\x03\x04\0\0", "not a text file"),
        ("1 2\n3 4\n", "line 2"),
        (text(header=("user", "item", "timestamp")), "line 1 names a time, but no rating"),
        (text(header=("user", "timestamp", "rating")), "line 1 names a time, but no item"),
        ("id,user_id,game_id,rating\n1,7,31,2.5\n", "line 1.*could be the item: .'id', 'game_id'"),
        ("user_id,candidate_id,rating,source\n7,31,2.5,web\n", "could be the item"),
        ("game_id,user_id,hours\ng1,p1,4\n", "line 1 names only the user"),
        ("player,rating,game\n1,4,10\n", "line 1 names only the rating"),
        ("user,item,year,grade\n1,31,1999,2.5\n", "line 1 has two columns that could be the rat"),
        (",uid,sku,value\n0,7,31,2.5\n1,7,32,3\n", "line 1 starts four columns"),
        ("0,7,31,2.5\n1,7,32,3\n2,8,31,4\n", "line 1 starts four columns"),
        ("zed,anthem,N/A\n" + text(), "line 1.*not a number"),
        (text() + "4,5,2\u00b2\n", "line 5.*not a number"),
        (text() + "," * 5000 + "x\n", "line 5 has 5,001 fields, over the limit"),
        (text() + "4,5,3" + "," * 900 + "x\n", "line 5.*more fields"),
        (text() + '4,"5,3\n6,"7,4\n', "line 5 opens a quote"),
        ("1,5,1700000035\n2,5,1700000036\n", "line 1.*seems to hold times"),
        (text() + "\n4,5,good\n", "line 6.*not a number"),
        ("1,5,good\n" + text(), "line 1.*not a number"),
        ("ann,x,n/a\nann,y,3\nbo,x,2\n", "line 1.*not a number"),
        ("1,5\n" + text(), "line 1.*missing"),
        (text() + "4,,3\n", "line 5.*item is missing"),
        (text() + "4,5,3,5\n", "line 5.*more fields"),
        (text() + '4,"5,3\n', "line 5 opens a quote"),
        (text(";") + "4;5;1,234\n", "line 5.*decimals or thousands"),
        (text(header=("user", "item", "rating", "score")), "line 1 has two columns for the rating"),
        (text(rows=[(*row, "1", "2") for row in ROWS]), "line 1 starts 4 rows of 5 columns"),
    ],
)
def test_bad_files_name_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"r.txt: .*{message}"):
        read(tmp_path, content)


@pytest.fixture(scope="module")
def few():
    return data.movielens().take(np.arange(3000))


def tables(run):
    return tuple(x.get_table() for x in (run.model.user, run.model.movie, run.model.genre))


@pytest.mark.once
def test_a_few_steps_in_the_interpreter_match_xla(few, monkeypatch):
    monkeypatch.setattr(movielens, "BATCH", 64)
    few = few.take(np.arange(200))
    assert_close(
        *(tables(movielens.train(few, backend, epochs=1)) for backend in ("interpret", "xla"))
    )


@pytest.mark.once
def test_resuming_equals_an_unbroken_run(few, tmp_path):
    movielens.train(few, epochs=1, checkpoint_dir=tmp_path)
    resumed = movielens.train(few, epochs=2, checkpoint_dir=tmp_path)
    assert_close(tables(resumed), tables(movielens.train(few, epochs=2)), 0)
    with pytest.raises(ValueError, match="other ratings"):
        movielens.train(few, seed=1, checkpoint_dir=tmp_path)


@pytest.mark.once
def test_resuming_from_a_directory_without_a_manager(few, tmp_path):
    with movielens._manager(tmp_path / "managed") as manager:
        movielens.train(few, epochs=1, checkpoint_dir=manager.directory)
    old = tmp_path / "managed" / "1" / "default"  # As snx.save writes it.
    resumed = movielens.train(few, epochs=2, checkpoint_dir=old)
    assert_close(tables(resumed), tables(movielens.train(few, epochs=2)), 0)


def command(*flags):
    arguments = [sys.executable, "-m", "sparse_nnx.examples.movielens", *map(str, flags)]
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.mark.once
def test_the_command_beats_biases():
    lines = dict(line.split(": ", 1) for line in command().stdout.splitlines() if ": " in line)
    ours, *_, baseline = lines["Held-out RMSE"].rstrip(")").split()
    assert lines["Backend"] == "cpu" and float(ours) < float(baseline) - 0.01 < 0.89


@pytest.mark.once
def test_the_command_on_a_file(tmp_path):
    (tmp_path / "r.csv").write_text(text())
    flags = "--epochs", 1, "--backend", "xla", "--checkpoint_dir", tmp_path / "run"
    done = command("--ratings", tmp_path / "r.csv", *flags)
    assert len(done.stderr.splitlines()) < 10  # The progress bar, and no logs.
    assert (
        "4 ratings, 3 items, 3 users\nBackend: xla" in done.stdout
        and "Nearest to 10:" in done.stdout
    )
