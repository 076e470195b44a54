"""Tell a library's file from one of the user's project, by what the installers have recorded."""

from __future__ import annotations

import csv
import functools
import os
import site
import sysconfig
from pathlib import Path

# All that lies in these is installed, though conda and Debian do not always keep a record.
_INTERPRETERS_OWN = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib")),
        sysconfig.get_config_var("DESTSHARED") or sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


@functools.cache
def is_installed(file: str, module_name: str) -> bool:
    """Return whether a module belongs to the standard library or to an installed distribution.

    An editable one records no modules, so they count as the user's, which they are.
    """
    if file.startswith(_INTERPRETERS_OWN):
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
    except OSError:
        return frozenset()


@functools.cache
def _read_records(root: Path, _changed_at: int) -> frozenset[str]:
    """Return the files of the distributions in a folder or an archive, or else their packages."""
    if root.is_dir() and not any(x.lower().endswith("-info") for x in os.listdir(root)):
        return frozenset()  # which spares most programs a slow import
    import importlib.metadata

    recorded: set[str] = set()
    for each in importlib.metadata.distributions(path=[str(root)]):
        # A build leaves its list of sources in the project's own folder too.
        is_project = each.read_text("SOURCES.txt") and not each.read_text("installed-files.txt")
        if record := each.read_text("RECORD"):
            recorded.update(row[0] for row in csv.reader(record.splitlines()) if row)
        elif root.suffix == ".egg" or not is_project:
            recorded.update((each.read_text("top_level.txt") or "").split())
    return frozenset(recorded)
