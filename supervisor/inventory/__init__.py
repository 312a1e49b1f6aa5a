"""What devices there are, how healthy they are and who holds them. It knows no kubelet API."""
