"""Tell a library's file from one of the user's project, by what the installers have recorded."""

from __future__ import annotations

import csv
import functools
import os
import site
import sys
import sysconfig
import zipfile
from pathlib import Path
from typing import Final

# All that lies in these is installed, though conda and Debian do not always keep a record.
INTERPRETERS_OWN: Final = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib")),
        os.path.join(sys.base_prefix, sys.platlibdir, "python{}{}.zip".format(*sys.version_info)),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def package_of(module: str) -> str:
    return module.partition(".")[0]


def package_of_class(kind: type) -> str:
    return package_of(str(getattr(kind, "__module__", "")))  # SWIG's have none


@functools.cache
def is_installed(file: str, module_name: str) -> bool:
    """Return whether a module belongs to the standard library or to an installed distribution.

    An editable one records no modules, so they count as the user's, which they are.
    """
    if file.startswith(INTERPRETERS_OWN):
        return True
    path = Path(os.path.abspath(file))
    depth = module_name.count(".") + path.name.startswith("__init__.")
    if depth >= len(path.parents):
        return False
    root, recorded = path.parents[depth], _recorded_in(path.parents[depth])
    inside = path.relative_to(root)
    return inside.as_posix() in recorded or inside.parts[0].partition(".")[0] in recorded


def _recorded_in(root: Path) -> frozenset[str]:
    try:
        return _read_records(root, root.stat().st_mtime_ns)
    except (OSError, zipfile.BadZipFile):
        return frozenset()


@functools.cache
def _read_records(root: Path, _changed_at: int) -> frozenset[str]:
    """Return the files of the distributions in a folder or an archive, or else their packages."""
    recorded: set[str] = set()
    for info in (root if root.is_dir() else zipfile.Path(root)).iterdir():
        if not info.name.lower().endswith((".dist-info", "egg-info")):
            continue
        has = {each.name for each in info.iterdir()} if info.is_dir() else set()
        # A build leaves its list of sources in the project's own folder too.
        is_project = "SOURCES.txt" in has and "installed-files.txt" not in has
        if "RECORD" in has:
            rows = csv.reader((info / "RECORD").read_text(encoding="utf-8").splitlines())
            recorded.update(row[0] for row in rows if row)
        elif "top_level.txt" in has and (root.suffix == ".egg" or not is_project):
            recorded.update((info / "top_level.txt").read_text(encoding="utf-8").split())
    return frozenset(recorded)
