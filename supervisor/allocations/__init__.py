"""The record of who holds what: its events, its states and its files."""
