"""One changed line for SB3, Tianshou, EnvPool and DI-engine. Each is imported on its own."""
