"""The private engine. Imports point down only: pool, backends, group, data."""
