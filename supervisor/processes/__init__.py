"""The worker processes: which should exist, and starting, hearing and replacing them."""
