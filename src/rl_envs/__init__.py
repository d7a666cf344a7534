"""These are the bundled environments. Each is a plain verifiers module, and knows nothing of the rest of Tercet.

Every module whose name has no leading underscore is an environment that a config can name.
"""
