"""Runs one rank of `rl doctor`'s all-reduce. Its arguments are the device, the rendezvous file and a deadline."""

import signal
import sys

import torch
import torch.distributed as dist

from trainer import distributed

NUMBERS = 2**22  # enough to take the transports that a gradient takes


def main(device_type: str, rendezvous_file: str, seconds: str) -> None:
    signal.alarm(int(seconds))  # with no handler, it also ends a process that hangs in native code
    device = distributed.join(device_type, rendezvous_file)
    values = torch.ones(NUMBERS, device=device)
    dist.all_reduce(values)
    if not (values == dist.get_world_size()).all():
        sys.exit("The sum is wrong.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
