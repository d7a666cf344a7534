"""How the services reach each other: ZeroMQ, the HTTP client for inference, keys and heartbeats."""
