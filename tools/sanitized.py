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
TESTS = [f"tests/engine/test_{name}.py" for name in ("core", "twin", "first_k", "lock_step")]


def main():
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("shmvec", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so"))
        for file in ("pyproject.toml", "setup.py", "setup.cfg", "README.md"):
            shutil.copy(ROOT / file, copy)
        headers = [f"-isystem{sysconfig.get_path('include')}", f"-isystem{np.get_include()}"]
        flags = " ".join(["-O2", "-g", "-fno-wrapv", *WARNINGS, *SANITISERS, *headers])
        build = {"CC": "gcc", "CFLAGS": flags, "SHMVEC_REQUIRE_CORE": "1"}
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        subprocess.run(command, cwd=copy, env=os.environ | build, check=True)
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
        variables |= {"PYTHONMALLOC": "malloc", "PYTHONPATH": name, "SHMVEC_PURE": "0"}
        # Python counts its blocks only with its own allocator.
        chosen = ["-m", "not slow and not alone", "-k", "not leaks", *TESTS]
        command = [sys.executable, "-m", "pytest", "-q", *chosen]
        sys.exit(subprocess.run(command, cwd=copy, env=os.environ | variables).returncode)


if __name__ == "__main__":
    main()
