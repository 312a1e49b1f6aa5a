"""This package is the front end for Dynamic Resource Allocation."""
