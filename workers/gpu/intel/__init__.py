"""Intel GPUs, and any other DRM card."""
