"""This package holds the command line's parser, one module for each command, and the screen."""
