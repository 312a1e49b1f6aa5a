"""Runs the commands of the [[hooks]] tables."""
