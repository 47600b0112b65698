"""TuningCache: tuned results in SQLite, which locks between processes and undoes an unfinished write."""

import json
import reprlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from ....handle.changes import changes
from ....handle.errors import TuningCacheError
from ....handle.folders import cache_folder
from ..files import as_path, read_at_most, write_whole
from .results import TuningRecord, record_to_json, trial_to_json, trials_from_json

FORMAT_VERSION = 1
_EXPORT_FORMAT = "oprkit tuning results"
_KEY = TuningRecord._fields[:-1]
MAX_EXPORT_BYTES = 256 << 20


class LockedError(TuningCacheError):
    """The file may be sound, and usable later."""


class TuningCache:
    """The SQLite file of tuned results, for listing, exporting, importing and deleting them.

    Handles read and write the default file by themselves, and processes can share it. Every method raises
    `TuningCacheError` if a file cannot be read or written, is damaged or locked, or has an unknown format.

    Attributes:
        path: The file. By default it is `tuning.sqlite` in `$OPRKIT_CACHE_DIR`, or else in the user's cache folder
            (`~/.cache/oprkit`).
    """

    _imports = 0  # in this process; each outdates the traces that found no result
    _lock_seconds = 1.0  # a write holds the lock for milliseconds

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        self.path = cache_folder() / "tuning.sqlite" if path is None else as_path(path)

    def __repr__(self) -> str:
        return f"TuningCache({str(self.path)!r})"

    def records(self) -> list[TuningRecord]:
        """Return every result, skipping damaged ones. A file that does not exist has none."""
        return self._select("1")

    def clear(self) -> None:
        """Delete the file, even if it is damaged. Existing handles keep the choices that they have made."""
        with self._reporting(self.path):
            for suffix in ("-journal", ""):
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def export_to(self, path: str | PathLike[str]) -> int:
        """Write every result to a JSON file, and return their number. On failure an existing file is left as it was."""
        path = as_path(path)
        results = list(map(record_to_json, self.records()))
        document = {"format": _EXPORT_FORMAT, "version": FORMAT_VERSION, "results": results}
        with self._reporting(path):
            if path.exists() and self.path.exists() and self.path.samefile(path):
                raise ValueError("it is the cache itself")
            write_whole(path, json.dumps(document, indent=1) + "\n")
        return len(results)

    def import_from(self, path: str | PathLike[str]) -> int:
        """Add the results of a file that `export_to` wrote, of at most 256 MiB, and return their number.

        They replace any with the same key. If one is damaged, none is added.
        """
        path = as_path(path)
        with self._reporting(path):
            document = json.loads(read_at_most(path, MAX_EXPORT_BYTES))
            if not (isinstance(document, dict) and document.get("format") == _EXPORT_FORMAT):
                raise ValueError("it is not a file that `oprkit cache export` wrote")
            _check_version(document.get("version"))
            if not isinstance(document.get("results"), list):
                raise ValueError("it has no list of results")
            records = [_imported(number, each) for number, each in enumerate(document["results"], 1)]
        self._put(records)
        TuningCache._imports += 1
        changes.note()
        return len(records)

    def _find(self, device: str, operator: str, problem: str) -> list[TuningRecord]:
        return self._select("device = ? AND operator = ? AND problem = ?", device, operator, problem)

    def _problems(self, device: str, operator: str) -> set[str]:
        return {each.problem for each in self._select("device = ? AND operator = ?", device, operator)}

    def _put(self, records: Iterable[TuningRecord]) -> None:
        rows = [(*each[:-1], json.dumps(list(map(trial_to_json, each.trials)))) for each in records]
        with self._reporting(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(self._connect()) as database:
                database.execute("BEGIN IMMEDIATE")
                if not _has_table(database):
                    columns = ", ".join(f"{name} TEXT NOT NULL" for name in TuningRecord._fields)
                    database.execute(f"CREATE TABLE results ({columns}, PRIMARY KEY ({', '.join(_KEY)}))")
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", rows)
                database.execute("COMMIT")

    def _select(self, condition: str, *values: str) -> list[TuningRecord]:
        with self._reporting(self.path):
            if not self.path.exists():
                return []
            with closing(self._connect()) as database:
                query = f"SELECT * FROM results WHERE {condition} ORDER BY {', '.join(_KEY)}"
                rows = database.execute(query, values).fetchall() if _has_table(database) else []
        records = []
        for row in rows:
            with suppress(ValueError, TypeError, RecursionError):
                records.append(TuningRecord._make((*row[:-1], trials_from_json(json.loads(row[-1])))))
        return records

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=self._lock_seconds, isolation_level=None)
        database.text_factory = lambda data: data.decode(errors="replace")  # a damaged row must not hide the others
        return database

    @staticmethod
    @contextmanager
    def _reporting(path: str | PathLike[str]) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, RecursionError) as error:
            cause = getattr(error, "strerror", None) or error
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise LockedError(f"{path}: another process or connection keeps it locked") from error
            kind = "it is not JSON: " if isinstance(error, json.JSONDecodeError | UnicodeError) else ""
            raise TuningCacheError(f"{path}: {kind}{cause}") from error


def _check_version(version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(f"its format version is {reprlib.repr(version)}; this oprkit reads version {FORMAT_VERSION}")


def _has_table(database: sqlite3.Connection) -> bool:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version:
        _check_version(version)
    return bool(version)


def _imported(number: int, data: Any) -> TuningRecord:
    try:
        if not (isinstance(data, dict) and all(isinstance(data.get(name), str) for name in _KEY)):
            raise ValueError(f"it needs {', '.join(_KEY)} as text")
        "".join(data[name] for name in _KEY).encode()  # JSON can spell half a character, which SQLite refuses
        return TuningRecord._make((*(data[name] for name in _KEY), trials_from_json(data.get("trials"))))
    except ValueError as error:
        raise ValueError(f"result {number} is damaged: {error}") from None
