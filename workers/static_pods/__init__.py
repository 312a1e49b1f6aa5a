"""Static pods: each is given to the kubelet once it can run, and again if it is rejected."""
