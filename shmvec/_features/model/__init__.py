"""`ModelRollout`: step a learned model in place of the real envs."""
