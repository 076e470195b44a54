"""Snapshots that releases wrote, each with the future that must follow from it."""
