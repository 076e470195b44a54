"""The log of an evaluation. docs/evaluation-log.md has its format."""
