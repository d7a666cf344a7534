"""What tests and scripts/gpu_check share: tiny models, plain references, and ways to start the product."""
