"""This package converts between chat messages and token ids, with their tool calls, reasoning and images."""
