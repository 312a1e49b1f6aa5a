"""This package is the front end for the device plugin API."""
