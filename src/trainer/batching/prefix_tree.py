"""Lays sequences out as a prefix tree, in which a token that several of them share appears once. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl_core.prefixes import common_prefix_length


@dataclass
class Branch:
    """Holds the nodes that one sequence adds to the tree. They lie side by side."""

    path: np.ndarray  # its ancestors, then its own nodes
    size: int  # how many are its own

    @property
    def ancestors(self) -> int:
        return len(self.path) - self.size

    @property
    def first_node(self) -> int:
        return self.path[-self.size]

    @property
    def last_node(self) -> int:
        return self.path[-1]


@dataclass
class Tree:
    """Nodes are numbered depth first, so node k is an ancestor of node q, or q itself, when k <= q < ends[k]."""

    ids: np.ndarray  # [nodes], the token of each
    positions: np.ndarray  # [nodes], its position in its sequences
    ends: np.ndarray  # [nodes], one past its last descendant
    branches: list[Branch]  # in the order of their nodes
    paths: list[np.ndarray]  # for each sequence, the node of each token


def build_tree(sequences: Sequence[list[int]], share: bool = True) -> Tree:
    """Without `share`, the sequences simply lie end to end."""
    ids: list[int] = []
    branches = []
    paths = [np.arange(0)] * len(sequences)

    # In sorted order, a sequence shares its longest prefix with the one just before it.
    previous_sequence: list[int] = []
    previous_path = np.arange(0)
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index]):
        sequence = sequences[index]
        shared = common_prefix_length(previous_sequence, sequence) if share else 0
        new_ids = sequence[shared:]
        new_nodes = len(ids) + np.arange(len(new_ids))
        path = np.concatenate([previous_path[:shared], new_nodes])
        paths[index] = path
        ids += new_ids
        if new_ids:
            branches.append(Branch(path, len(new_ids)))
        previous_sequence, previous_path = sequence, path

    positions = np.zeros(len(ids), dtype=np.int64)
    ends = np.zeros(len(ids), dtype=np.int64)
    for branch in branches:
        positions[branch.path] = np.arange(len(branch.path))
        ends[branch.path] = branch.last_node + 1
    return Tree(np.array(ids), positions, ends, branches, paths)
