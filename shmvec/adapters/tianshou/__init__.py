"""Tianshou: `from shmvec.adapters.tianshou import SubprocVectorEnv`, and its relatives."""

from shmvec._base.errors import needing_extra

with needing_extra("tianshou", "tianshou"):
    from shmvec.adapters.tianshou._envs import RayVectorEnv, ShmemVectorEnv, SubprocVectorEnv
    from shmvec.adapters.tianshou._finite import FiniteVectorEnv
    from shmvec.adapters.tianshou._wrappers import VectorEnvNormObs, VectorEnvWrapper

__all__ = [
    "FiniteVectorEnv",
    "RayVectorEnv",
    "ShmemVectorEnv",
    "SubprocVectorEnv",
    "VectorEnvNormObs",
    "VectorEnvWrapper",
]
