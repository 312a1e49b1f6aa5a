"""This package turns the config files, the flags and the variables into settings."""
