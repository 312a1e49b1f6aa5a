"""Observers do what follows from a refresh, such as readiness, history and hooks."""
