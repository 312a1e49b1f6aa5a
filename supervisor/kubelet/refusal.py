"""Either front end says no to the kubelet by raising a refusal."""


class Refusal(Exception):
    """Its text goes to the kubelet, and from there into the pod's events."""
