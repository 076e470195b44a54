"""`make test-release`: the built package, on the oldest and the newest set that we support.

It installs the sdist, the wheel and a git URL into virtual environments, each with a compiler and
without, on the oldest and the newest Python. It runs the README's program and the commands from
them, outside the checkout, and the tests of values and of the core against both sets. It also sees
that no wheel is built whose core is missing, and that the changelog begins with this version.
"""

import concurrent.futures
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
TOOLS = ["pytest", "pytest-timeout", "hypothesis", "psutil", "pygame-ce"]
OLDEST = ["numpy==1.26.*", "gymnasium==1.1.*"]
# The other targets have run the rest, which depends less on the versions.
CORE = [
    *[f"tests/engine/test_{name}.py" for name in ("values", "core", "twin", "threads")],
    *[f"tests/vector/test_{name}.py" for name in ("parity", "surface")],
    *[f"tests/features/test_{name}.py" for name in ("async", "collector", "normalize", "scores")],
    *[f"tests/snapshot/test_{name}.py" for name in ("snapshots", "state", "code")],
    "tests/engine/test_placement.py",
    *[f"tests/formats/test_{name}.py" for name in ("pickles", "logs")],
    "tests/engine/test_libraries.py::test_a_modules_annotations_do_not_prevent_a_clean_start",
]
# Goes on inside the `with` of the README's program, whose env this policy ends in one step.
SOLVED = """
        from shmvec import evaluate
        evaluate(envs, lambda obs: -obs % 10, 500, log="log")
        results = evaluate(envs, lambda obs: 1 / 0, 500, log="log")
        print(envs.stats().compiled, sum(result.length == 1 for result in results))
"""
AGAIN = ["--no-deps", "--force-reinstall", "--no-cache-dir"]
NO_COMPILER = ["env", "CC=/bin/false"]
FOR_RELEASE = ["env", "SHMVEC_REQUIRE_CORE=1"]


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
    pip_install(folder, requirements, compiled=True)
    report = json.loads(run(folder / "bin/shmvec", "bench", "CartPole-v1", "--json", cwd=folder))
    assert report["results"]["shmvec"]["steps_per_second"] > 0 and not report["errors"], report
    assert list(folder.glob("lib/*/site-packages/shmvec/py.typed"))
    run(folder / "bin/pip", "install", "-q", *TOOLS, cwd=folder)
    return folder


def pip_install(folder, requirements, compiled, prefix=()):
    """Install, run the README's program, resume its evaluation, and see which core they use."""
    run(*prefix, folder / "bin/pip", "install", "-q", *requirements, cwd=folder)
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    with tempfile.TemporaryDirectory(dir=folder) as empty:
        # Isolated, so that no PYTHONPATH leads back to the checkout.
        printed = run(folder / "bin/python", "-I", "-c", program + SOLVED, cwd=empty)
        assert printed.splitlines()[-1] == f"{compiled} 500", printed
        assert "500" in run(folder / "bin/shmvec", "results", "log", cwd=empty)


def without_a_compiler(folder, source):
    pip_install(folder, [*AGAIN, source], False, NO_COMPILER)


def from_the_wheel(python, folder, wheel):
    run(python, "-m", "venv", folder, cwd=folder.parent)
    pip_install(folder, [wheel, *TOOLS], True, NO_COMPILER)
    return passes(folder, ["tests/engine/test_core.py"])


def build(clone, folder):
    """Return a wheel and an sdist. The wheel is of the sdist, which so must hold all sources."""
    run(*FOR_RELEASE, sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    version = re.search(r"^## (\S+)", (clone / "CHANGELOG.md").read_text(), re.M)[1]
    assert wheel.name.startswith(f"shmvec-{version}-cp310-abi3-"), wheel
    return wheel, sdist


def builds_no_wheel(clone, prefix, reason):
    command = [*prefix, sys.executable, "-m", "build", "--wheel", clone]
    result = subprocess.run(command, cwd=clone.parent, capture_output=True, text=True)
    printed = result.stdout + result.stderr
    assert result.returncode and reason in printed and not list(clone.glob("dist/*")), printed


def passes(folder, tests=CORE):
    command = [folder / "bin/pytest", "-q", "-m", "not slow and not alone", *tests]
    result = subprocess.run(command, cwd=folder.parent / "copy", capture_output=True, text=True)
    version = run(folder / "bin/python", "-V", cwd=folder)
    print(folder.name, version, result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # From a clone, so that nothing that was built here can get in.
        run("git", "clone", "-q", ROOT, clone := scratch / "clone", cwd=scratch)
        wheel, sdist = build(clone, scratch)
        builds_no_wheel(clone, [*FOR_RELEASE, *NO_COMPILER], "/bin/false")
        (clone / "shmvec/_engine/core/table.c").write_text("#error the core is broken\n")
        builds_no_wheel(clone, [], "the core is broken")
        found, url = pythons(), f"git+file://{ROOT}"
        # Without the source beside them, the tests can only import what was installed.
        for folder in ("tests", "tools"):
            shutil.copytree(ROOT / folder, scratch / "copy" / folder)
        shutil.copy(ROOT / "pyproject.toml", scratch / "copy")

        def oldest():
            passed = passes(folder := install(found[0], scratch / "oldest", [sdist, *OLDEST]))
            without_a_compiler(folder, sdist)
            return from_the_wheel(found[0], scratch / "oldest-wheel", wheel) and passed

        def newest():
            passed = passes(folder := install(found[-1], scratch / "newest", [url]))
            without_a_compiler(folder, url)
            pip_install(folder, [*AGAIN, wheel], compiled=True)
            return from_the_wheel(found[-1], scratch / "newest-wheel", wheel) and passed

        with concurrent.futures.ThreadPoolExecutor() as threads:
            passed = list(threads.map(lambda job: job(), [oldest, newest]))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
