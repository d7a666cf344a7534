"""Lays sequences out as a prefix tree, in which a token that several of them share appears once. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass
class Branch:
    """The nodes that one sequence adds, which lie side by side."""

    path: np.ndarray  # its ancestors, then its own nodes
    size: int


@dataclass
class Tree:
    """Nodes are numbered depth first, so node k is an ancestor of node q, or q itself, when k <= q < ends[k]."""

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    branches: list[Branch]  # in the order of their nodes
    paths: list[np.ndarray]  # for each sequence, the node of each token


def common_length(one: list[int], other: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def build_tree(sequences: Sequence[list[int]], share: bool = True) -> Tree:
    """Without `share`, the sequences simply lie end to end."""
    paths, branches = [np.arange(0)] * len(sequences), []
    ids: list[int] = []
    path, before = np.arange(0), list[int]()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):  # the closest relative comes just before
        own = sequences[index][common_length(before, sequences[index]) * share :]
        before = sequences[index]
        paths[index] = path = np.concatenate([path[: len(before) - len(own)], len(ids) + np.arange(len(own))])
        ids += own
        if own:
            branches.append(Branch(path, len(own)))
    positions, ends = np.zeros((2, len(ids)), dtype=np.int64)
    for branch in branches:
        positions[branch.path], ends[branch.path] = np.arange(len(branch.path)), branch.path[-1] + 1
    return Tree(np.array(ids), positions, ends, branches, paths)
