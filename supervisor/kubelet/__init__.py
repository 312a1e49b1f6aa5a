"""This package talks with the kubelet. It has the front ends, and what they share."""
