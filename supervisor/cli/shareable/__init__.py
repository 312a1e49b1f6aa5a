"""This package decides what a report may hold. Each module keeps only what it knows to be safe."""
