"""What `ModelRollout` needs of a model and of the real envs."""
