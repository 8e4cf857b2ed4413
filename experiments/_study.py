"""A command's folder, which holds the results of one choice of settings, and a study's jobs."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from tqdm.auto import tqdm

from pp_bounded._io.atomic import remove_abandoned_drafts, writing
from pp_bounded._run.jobs import Workers

from ._cli import TIMES
from ._cluster import executor_at

_MARKER = "settings.json"


def write_text(path: Path, text: str) -> None:
    with writing(path) as draft:
        draft.write_text(text, "utf-8", errors="replace")


def claim(folder: Path, command: str, settings: Mapping[str, Any]) -> None:
    """Take a new or empty folder, or one that the same command filled with the same settings."""
    wanted = json.loads(json.dumps({"pp_bounded_study": command, **settings}))
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give a folder as --out.")
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(folder)
    # A run that was killed while it wrote its settings has left at most their draft.
    if all(file.match(f".{_MARKER}.*.part") for file in folder.iterdir()):
        write_text(folder / _MARKER, json.dumps(wanted, indent=2))
    try:
        found = json.loads((folder / _MARKER).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        found = None
    if not isinstance(found, dict) or found.get("pp_bounded_study") != command:
        raise ValueError(
            f"{folder} holds files that are not this study's. Give a new or empty folder as --out."
        )
    if changed := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        raise ValueError(
            f"{folder} holds results with another {' and '.join(changed)}; see its {_MARKER}. "
            "Give another folder as --out, or delete this one."
        )


@dataclass(frozen=True)
class Study:
    """Keeps each finished result, so that a rerun goes on where the last one stopped."""

    folder: Path
    workers: Workers

    def results(
        self, function: Callable[[Any, Any], xr.DataTree], jobs: Mapping[str, Any], title: str
    ) -> dict[str, xr.DataTree]:
        """Each job's ``function(shared, job)``, by name. Only those that are missing are run."""
        missing = {name: job for name, job in jobs.items() if not self._file(name).exists()}
        done, saved = self.workers.run(function, missing), len(jobs) - len(missing)
        for name, result in tqdm(done, title, len(jobs), initial=saved, disable=not missing):
            with writing(self._file(name)) as draft:
                result.to_netcdf(draft, engine="h5netcdf")
        return {name: self.read(name) for name in jobs}

    def read(self, name: str) -> xr.DataTree:
        try:
            with xr.open_datatree(file := self._file(name), engine="h5netcdf") as saved:
                return saved.load()
        except OSError as error:
            raise ValueError(f"{file} cannot be read. Delete it, and run again.") from error

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_text(self.folder / f"{name}.csv", table.to_csv(index=False, float_format="%.5g"))

    def write_report(self, html: str) -> None:
        write_text(self.folder / "report.html", html)
        print(f"Report: {self.folder / 'report.html'}")

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}.nc"


@contextmanager
def study_of(args: argparse.Namespace, shared: Any, **settings: Any) -> Iterator[Study]:
    """The study in ``--out``. Its jobs run on ``--scheduler``, and all get ``shared``."""
    with executor_at(args.scheduler) as executor, Workers(executor, shared) as workers:
        claim(args.out, args.command, settings | {"version": version("pp-bounded")})
        time = TIMES[args.command][args.preset]
        print(f"The whole {args.preset} preset takes roughly {time} on one core.", file=sys.stderr)
        yield Study(args.out, workers)
