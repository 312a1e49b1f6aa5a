"""This package decides which workers should exist, and starts, hears and replaces them."""
