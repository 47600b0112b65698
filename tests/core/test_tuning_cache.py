"""Tuned results on disk."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from timed_operator import Race, runs, use_toy_clock

import oprkit as ok

FORMATS = Path(__file__).parent / "formats"
WORKER = """
import os, sqlite3, sys, numpy, pytest, oprkit as ok, timed_operator
timed_operator.use_toy_clock(pytest.MonkeyPatch())
handle = ok.create_handle("cpu")
handle.strategy = "PROFILE"
for power in range(int(sys.argv[1]), 16, 4):
    handle.create_operator("Race")(numpy.ones(2**power, "float32"))
if sys.argv[1] == "0":
    database = sqlite3.connect(ok.TuningCache().path, timeout=60)
    database.execute("PRAGMA cache_size = 1")  # so that the unfinished write reaches the file
    database.execute("UPDATE results SET trials = zeroblob(100000)")
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def toy_clock(monkeypatch):
    use_toy_clock(monkeypatch)


def chosen(*lengths):
    """By a new handle that tunes."""
    handle = ok.create_handle("cpu")
    handle.strategy = ok.Strategy.PROFILE
    return {handle.create_operator(Race).plan(np.ones(length, np.float32)).algorithm for length in lengths}


def execute(cache, statement):
    with closing(sqlite3.connect(cache.path)) as database, database:
        database.execute(statement)


@pytest.mark.filterwarnings("error")
def test_processes_share_a_cache_and_one_that_dies_writing_loses_nothing_finished(cache):
    environment = os.environ | {"OPRKIT_CACHE_DIR": str(cache.path.parent), "PYTHONWARNINGS": "error::RuntimeWarning"}
    commands = ([sys.executable, "-c", WORKER, str(index)] for index in range(4))
    workers = [
        subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1] / "support") for command in commands
    ]
    assert [worker.wait() for worker in workers] == [-9, 0, 0, 0]
    assert (chosen(*(2**power for power in range(16))), runs) == ({"greedy"}, {})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", ["'{'", "'[]'", "'[{\"label\": 1}]'", "x'ff00'", "CAST(x'ff' AS TEXT)", "7"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, damage):
    chosen(1, 2)
    execute(cache, f"UPDATE results SET trials = {damage} WHERE rowid = 1")
    assert len(cache.records()) == 1
    assert chosen(1) == {"greedy"}
    assert len(cache.records()) == 2


@pytest.mark.parametrize("state", ["garbage", "truncated", "newer", "read-only", "no-folder"])
def test_a_cache_that_cannot_be_used_warns_once_is_left_alone_and_stops_nothing(cache, state, monkeypatch):
    chosen(1)
    watched = cache.path
    if state == "newer":
        execute(cache, "PRAGMA user_version = 2")
    elif state == "read-only":  # permissions would not stop root
        connect = sqlite3.connect
        monkeypatch.setattr(
            sqlite3, "connect", lambda path, **rest: connect(f"{path.as_uri()}?mode=ro", uri=True, **rest)
        )
    elif state == "no-folder":
        cache.clear()
        (watched := cache.path.parent).rmdir()
        watched.write_text("a file is in the way")
    else:
        cache.path.write_bytes(b"not a database" * 99 if state == "garbage" else cache.path.read_bytes()[:5000])
    before = watched.read_bytes()
    runs.clear()
    with pytest.warns(RuntimeWarning, match="not being kept in .*tuning.sqlite") as caught:
        assert chosen(8) == chosen(70, 80, 90) == {"greedy"}
    assert (len(caught), watched.read_bytes(), runs["steady"]) == (1, before, 2 * 12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exported_results_serve_after_an_import(cache, tmp_path, encoding):
    chosen(1, 2)
    records, file = cache.records(), tmp_path / "ship.json"
    assert cache.export_to(file) == 2
    file.write_text(file.read_text(), encoding, newline="\r\n")
    cache.clear()
    runs.clear()
    assert (cache.import_from(file), cache.import_from(file), cache.records()) == (2, 2, records)
    assert (chosen(1, 2), runs) == ({"greedy"}, {})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda document: document | {"version": 2}, "format version is 2"),
        (lambda document: [document], "not a file that `oprkit cache export` wrote"),
        (lambda document: document | {"results": [*document["results"], {}]}, "result 2 is damaged"),
        (lambda document: with_trial(document, policy=nested(40)), "result 1 is damaged: .*limit of 32"),
        (lambda document: with_trial(document, label="\ud800"), "result 1 is damaged"),
    ],
)
def test_a_bad_import_is_named_and_adds_nothing(cache, tmp_path, change, words):
    chosen(1)
    cache.export_to(file := tmp_path / "ship.json")
    file.write_text(json.dumps(change(json.loads(file.read_text()))))
    cache.clear()
    with pytest.raises(ok.TuningCacheError, match=rf"ship\.json: .*{words}"):
        cache.import_from(file)
    assert cache.records() == []


def test_a_failed_export_keeps_the_earlier_one(cache, tmp_path):
    chosen(1)
    (folder := tmp_path / "shipped").mkdir()
    cache.export_to(file := folder / "ship.json")
    before = file.read_bytes()
    script = "import oprkit, resource as r; r.setrlimit(r.RLIMIT_FSIZE, (99, 99)); oprkit.TuningCache(%r).export_to(%r)"
    result = subprocess.run([sys.executable, "-Bc", script % (str(cache.path), str(file))], capture_output=True)
    assert b"TuningCacheError" in result.stderr
    assert (list(folder.iterdir()), file.read_bytes()) == ([file], before)


def test_an_export_keeps_a_link_and_the_permissions(cache, tmp_path):
    chosen(1)
    (file := tmp_path / "ship.json").touch(0o640)
    (link := tmp_path / "link.json").symlink_to(file)
    cache.export_to(link)
    assert (link.is_symlink(), file.stat().st_mode & 0o777, cache.import_from(file)) == (True, 0o640, 1)


@pytest.mark.parametrize("lock", ["EXCLUSIVE", "IMMEDIATE"], ids=["reads-too", "writes-only"])
def test_a_locked_cache_costs_one_wait_and_one_warning_and_is_used_again_later(cache, monkeypatch, lock):
    chosen(1)
    connect, waits = sqlite3.connect, []
    with closing(connect(cache.path, isolation_level=None)) as holder:
        holder.execute(f"BEGIN {lock}")
        monkeypatch.setattr(
            sqlite3, "connect", lambda path, **rest: waits.append(rest["timeout"]) or connect(path, **rest)
        )
        with pytest.warns(RuntimeWarning, match="keeps it locked") as caught:
            assert chosen(8) == {"greedy"}
            first = waits.copy()
            assert chosen(70) == chosen(300) == {"greedy"}
    assert (len(caught), max(first), max(waits[len(first) :])) == (1, 1, 0)
    chosen(2)
    assert len(cache.records()) == 2


@pytest.mark.parametrize(
    "call", [lambda cache: ok.TuningCache(1), lambda cache: cache.export_to(None), lambda cache: cache.import_from([])]
)
def test_a_path_of_the_wrong_type_is_named(cache, call):
    with pytest.raises(ok.ArgumentTypeError, match="path is"):
        call(cache)


def test_an_endless_import_is_refused(cache):
    with pytest.raises(ok.TuningCacheError, match="limit of 256 MiB"):
        cache.import_from("/dev/zero")


def with_trial(document, **changes):
    document["results"][0]["trials"][0] |= changes
    return document


def nested(depth):
    return {"algo": "a", "config": None, "sub_policy": [nested(depth - 1)] if depth else []}


def test_an_export_never_overwrites_the_cache(cache):
    chosen(1)
    with pytest.raises(ok.TuningCacheError, match="it is the cache itself"):
        cache.export_to(cache.path)
    assert len(cache.records()) == 1


def test_files_of_format_1_open_whole(cache):
    cache.path.parent.mkdir()
    with closing(sqlite3.connect(cache.path)) as database:
        database.executescript((FORMATS / "tuning-1.sql").read_text())
    (record,) = cache.records()
    assert (record.operator, record.trials[0].policy.algo, len(record.trials)) == ("MultiHeadAttnForward", "fused", 8)
    assert record.trials[1].policy.sub_policy[2] == ok.ExecutionPolicy("proxy", config="64 queries, 16 MiB")
    cache.clear()
    cache.import_from(FORMATS / "tuning-1.json")
    assert cache.records() == [record]
