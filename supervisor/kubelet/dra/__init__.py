"""The front end for Dynamic Resource Allocation."""
