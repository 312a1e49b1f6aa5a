"""Asks the container runtime how it is set up, and what has become of some pods."""
