"""The front end for Dynamic Resource Allocation. It is loaded only on a node that uses it."""
