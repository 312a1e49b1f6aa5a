"""Keeps the host off the exclusive CPUs. A service of its own has the privilege for that."""
