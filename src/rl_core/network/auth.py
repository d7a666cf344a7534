"""A run that spans machines has one secret key. This module derives all its credentials from that key."""

import hashlib
import os
from typing import NamedTuple

import zmq
from zmq.utils import z85

RUN_KEY = "TERCET_KEY"  # the variable that holds the run's key
SERVER_KEY = "VLLM_API_KEY"  # the variable that holds the inference servers' bearer token


class CurveKeys(NamedTuple):
    public: bytes
    secret: bytes


def derived(purpose: str) -> bytes:
    """Returns a key for this purpose alone, so that the bearer token, which HTTP may expose, opens nothing else."""
    return hashlib.sha256(f"{purpose}/{os.environ[RUN_KEY]}".encode()).digest()


def curve_keys(purpose: str) -> CurveKeys:
    """Returns the key pair for one end of an encrypted ZeroMQ connection."""
    secret = z85.encode(derived(purpose))
    return CurveKeys(public=zmq.curve_public(secret), secret=secret)
