"""Asks the container runtime whether it acts on CDI names, and what has become of some pods."""
