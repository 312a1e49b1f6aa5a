"""The front end for the device plugin API: registration, the RPCs and the device list."""
