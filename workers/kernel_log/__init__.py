"""Follows the kernel's log for the workers of all devices."""
