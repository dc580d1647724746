"""Gives rows to raw ids. docs/architecture.md describes how."""
