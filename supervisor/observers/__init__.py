"""What follows from a refresh: readiness, history, hooks, isolation and facts for workers."""
