"""Reads the files that both the supervisor and the workers need."""
