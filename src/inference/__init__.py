"""The inference service samples tokens from the policy. It is stock vLLM, or the embedded engine."""
