"""The process that runs one environment. It needs only verifiers, so it also runs under other interpreters."""
