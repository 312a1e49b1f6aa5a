"""How workers read the host: sysfs, PCI, kernel events and the files that people edit."""
