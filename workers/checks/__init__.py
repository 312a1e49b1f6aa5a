"""Runs the part of `devwarden check` that looks at the node, and so might hang."""
