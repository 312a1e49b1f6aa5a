"""This package is the parent process and the command line. Every answer comes from memory."""
