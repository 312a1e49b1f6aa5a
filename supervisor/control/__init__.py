"""The requests that come in on the control socket: status, drain and reload."""
