"""All talk with the kubelet: the front ends, and what they share."""
