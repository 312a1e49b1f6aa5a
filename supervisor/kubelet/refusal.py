"""How either front end says no to the kubelet."""


class Refusal(Exception):
    """Its text goes to the kubelet, and from there into the pod's events."""
