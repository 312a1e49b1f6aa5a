"""The topology file, for machines whose own PCI tree hides its switches."""
