"""The command line: the parser, one module for each command, and the screen."""
