"""Groups of envs in Ray actors. Only this package imports Ray."""
