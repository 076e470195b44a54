"""Wrappers that record episodes and transitions."""
