"""The compiled core. Everything else about the package is in setup.cfg.

Without a compiler the result is a pure wheel, which runs the core's Python twin. With one, or with
SHMVEC_REQUIRE_CORE=1, the build fails if the core does. So an abi3 wheel always has the core.
"""

import os
import runpy
import shlex
import subprocess
import sysconfig
from glob import glob

import numpy
from setuptools import Extension, setup

CORE = "shmvec/_engine/core"
STABLE_ABI = "0x030A0000"
PROBE = f"""
#define Py_LIMITED_API {STABLE_ABI}
#include <Python.h>
#include <semaphore.h>
#include <stdatomic.h>
"""


def has_compiler():
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"
    flags = " ".join(os.environ.get(name, "") for name in ("CFLAGS", "CPPFLAGS"))
    command = [*shlex.split(f"{compiler} {flags}"), "-I", sysconfig.get_path("include")]
    try:
        subprocess.run([*command, "-fsyntax-only", "-xc", "-"], input=PROBE.encode(), check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


if os.environ.get("SHMVEC_REQUIRE_CORE", "") not in ("", "0") or has_compiler():
    macros = runpy.run_path(f"{CORE}/words.py")["macros"]()
    core = Extension(
        "shmvec._engine.core.compiled",
        sorted(glob(f"{CORE}/*.c")),
        depends=[f"{CORE}/core.h", f"{CORE}/words.py"],
        include_dirs=[numpy.get_include()],
        define_macros=[("Py_LIMITED_API", STABLE_ABI), *macros.items()],
        # The stable ABI makes calls of Python's macros, so each call should be a direct one.
        extra_compile_args=["-fvisibility=hidden", "-fno-plt"],
        py_limited_api=True,
    )
    setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
