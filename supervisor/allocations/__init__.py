"""This package keeps the record of who holds what, with its events, states and files."""
