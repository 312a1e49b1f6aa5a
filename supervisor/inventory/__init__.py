"""The inventory knows the devices, their health and their holders. It knows no kubelet API."""
