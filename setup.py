"""The compiled core. Everything else about the package is in setup.cfg."""

import numpy
from setuptools import Extension, setup

core = Extension(
    "shmvec._engine.core.compiled",
    ["shmvec/_engine/core/compiled.c"],
    include_dirs=[numpy.get_include()],
    optional=True,  # without a compiler, its Python twin runs
)
setup(ext_modules=[core])
