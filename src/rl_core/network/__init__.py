"""The services reach each other through this package: ZeroMQ, the inference client, keys and heartbeats."""
