"""The key of a run that spans machines, and the credentials that follow from it."""

import hashlib
import os

import zmq
from zmq.utils import z85

RUN_KEY = "TERCET_KEY"
SERVER_KEY = "VLLM_API_KEY"


def derived(purpose: str) -> bytes:
    """One for each purpose, so that the bearer token, which HTTP shows to the network, opens nothing else."""
    return hashlib.sha256(f"{purpose}/{os.environ[RUN_KEY]}".encode()).digest()


def curve_pair(purpose: str) -> tuple[bytes, bytes]:
    """The public and the secret key."""
    secret = z85.encode(derived(purpose))
    return zmq.curve_public(secret), secret
