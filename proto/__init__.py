"""Holds what crosses a process boundary, the table of kinds, and the readers of files."""
