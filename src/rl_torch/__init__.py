"""What the trainer and the embedded engine share, and that needs torch."""
