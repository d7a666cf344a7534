"""What the three services agree on: config, messages, transport, the run folder and the inference client."""
