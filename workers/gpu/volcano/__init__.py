"""The handshake with Volcano's scheduler."""
