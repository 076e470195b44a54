"""`make test-release`: the built package, on the oldest and the newest set that we support.

It installs the wheel and a git URL into empty virtual environments, runs `shmvec bench` from each
outside the checkout, and then runs the core tests against those installs.
"""

import concurrent.futures
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
TOOLS = ["pytest", "pytest-timeout", "hypothesis", "psutil", "pygame-ce"]
OLDEST = ["numpy==1.26.*", "gymnasium==1.1.*"]
# The other targets have run the heavy envs and the stress tests already.
CORE = ["tests/core", "tests/wrappers", "tests/stress/test_soak.py", "tests/stress/test_reports.py"]


def run(*command, cwd):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def pythons():
    """Return the supported interpreters here, oldest first."""
    candidates = [sys.executable, *(shutil.which(f"python3.{minor}") for minor in range(10, 20))]
    if shutil.which("pyenv"):
        candidates += Path(run("pyenv", "root", cwd=ROOT).strip()).glob("versions/3.*/bin/python")
    found = {}
    for python in filter(None, candidates):
        code = "import ensurepip, sys; print(sys.version_info[1])"
        answer = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
        if answer.returncode == 0 and int(answer.stdout) >= 10:
            found.setdefault(int(answer.stdout), python)
    return [found[minor] for minor in sorted(found)]


def install(python, folder, requirements):
    run(python, "-m", "venv", folder, cwd=folder.parent)
    run(folder / "bin/pip", "install", "-q", *requirements, cwd=folder)
    report = json.loads(run(folder / "bin/shmvec", "bench", "CartPole-v1", "--json", cwd=folder))
    assert report["results"]["shmvec"]["steps_per_second"] > 0 and not report["errors"], report
    assert list(folder.glob("lib/*/site-packages/shmvec/py.typed"))
    run(folder / "bin/pip", "install", "-q", *TOOLS, cwd=folder)
    return folder


def passes(folder, marks):
    command = [folder / "bin/pytest", "-q", "-m", f"not slow and {marks}", *CORE]
    result = subprocess.run(command, cwd=folder.parent / "copy", capture_output=True, text=True)
    version = run(folder / "bin/python", "-V", cwd=folder)
    print(folder.name, version, result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(sys.executable, "-m", "build", "--outdir", scratch, ROOT, cwd=scratch)  # by the sdist
        (wheel,) = scratch.glob("*.whl")
        found = pythons()
        jobs = [
            (found[0], scratch / "oldest", [wheel, *OLDEST]),
            (found[-1], scratch / "newest", [f"git+file://{ROOT}"]),
        ]
        # Without the source beside them, the tests can only import what was installed.
        shutil.copytree(ROOT / "tests", scratch / "copy/tests")
        shutil.copy(ROOT / "pyproject.toml", scratch / "copy")
        with concurrent.futures.ThreadPoolExecutor() as threads:
            passed = list(threads.map(lambda job: passes(install(*job), "not alone"), jobs))
        passed += [passes(folder, "alone") for _, folder, _ in jobs]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
