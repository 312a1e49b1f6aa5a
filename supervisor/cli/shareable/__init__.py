"""What a report may hold. Each module lists what is known to be safe, and leaves out the rest."""
