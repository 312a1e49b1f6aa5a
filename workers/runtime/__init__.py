"""Provides what every worker is made of: its base class, its loop and its process."""
