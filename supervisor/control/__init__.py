"""This package answers the requests that come in on the control socket."""
