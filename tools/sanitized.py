"""`make test-sanitized`: compile the core with warnings as errors, and test it under sanitisers."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1].resolve()
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
SANITISERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TESTS = [f"tests/engine/test_{name}.py" for name in ("twin", "first_k", "lock_step")]


def main():
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("shmvec", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        headers = [f"-isystem{sysconfig.get_path('include')}", f"-isystem{np.get_include()}"]
        source = copy / "shmvec/_engine/core/compiled.c"
        command = ["gcc", "-O2", "-g", "-shared", "-fPIC", *WARNINGS, *SANITISERS, *headers, source]
        subprocess.run([*command, "-o", source.with_suffix(".so")], check=True)
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
        variables |= {"PYTHONMALLOC": "malloc", "PYTHONPATH": name, "SHMVEC_PURE": "0"}
        # Python counts its blocks only with its own allocator.
        chosen = ["-m", "not slow and not alone", "-k", "not leaks", *TESTS]
        command = [sys.executable, "-m", "pytest", "-q", *chosen]
        sys.exit(subprocess.run(command, cwd=copy, env=os.environ | variables).returncode)


if __name__ == "__main__":
    main()
