"""The code that runs beside the envs, the same under every back end."""
