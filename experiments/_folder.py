"""A study's output folder, which holds the results of one choice of settings."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from pp_bounded._io.atomic import remove_abandoned_drafts, writing

_MARKER = "settings.json"


class StudyFolder:
    """Keeps each finished result, so that a rerun goes on where the last one stopped.

    It takes a new or empty folder, or one that the same study filled with the same settings.
    """

    def __init__(self, path: Path | str, study: str, settings: Mapping[str, Any]) -> None:
        self.path = Path(path)
        wanted = json.loads(json.dumps({"pp_bounded_study": study, **settings}))
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. Give a folder as --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(self.path)
        # A run that was killed while it wrote its settings has left at most their draft.
        if all(file.match(f".{_MARKER}.*.part") for file in self.path.iterdir()):
            self.write_text(_MARKER, json.dumps(wanted, indent=2))
            return
        found = self._settings()
        if found.get("pp_bounded_study") != study:
            raise ValueError(
                f"{self.path} holds files that are not this study's. Give a new or empty folder "
                "as --out."
            )
        if changed := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
            raise ValueError(
                f"{self.path} holds results with another {' and '.join(changed)}; see its "
                f"{_MARKER}. Give another folder as --out, or delete this one."
            )

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.nc").exists()

    def result(self, name: str, compute: Callable[[], xr.DataTree]) -> xr.DataTree:
        """The saved result of this name, which is computed and saved first if there is none."""
        if not self.has(name):
            self.save(name, compute())
        return self.read(name)

    def save(self, name: str, result: xr.DataTree) -> None:
        with writing(self.path / f"{name}.nc") as draft:
            result.to_netcdf(draft, engine="h5netcdf")

    def read(self, name: str) -> xr.DataTree:
        file = self.path / f"{name}.nc"
        try:
            with xr.open_datatree(file, engine="h5netcdf") as saved:
                return saved.load()
        except OSError as error:
            raise ValueError(f"{file} cannot be read. Delete it, and run again.") from error

    def write_text(self, name: str, text: str) -> Path:
        with writing(self.path / name) as draft:
            draft.write_text(text, encoding="utf-8")
        return self.path / name

    def _settings(self) -> dict[str, Any]:
        try:
            found = json.loads((self.path / _MARKER).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return {}
        return found if isinstance(found, dict) else {}
