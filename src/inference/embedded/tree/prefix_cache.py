"""Records which slot of the KV cache holds which token. Tokens with the same history share a slot."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

NO_SLOT = 0  # this slot is never given out

Edge = tuple[Hashable, int]  # the parent, which is a slot or a root, and the token that follows it


class PrefixCache:
    """Keeps a trie of tokens, and no tensors.

    A path is the list of a request's slots. It starts at a root, which stands for the weights that computed them.
    A slot that no path uses is free, but it keeps its token for later requests until it is needed for another.
    """

    def __init__(self, slots: int) -> None:
        self._slot_of_edge: dict[Edge, int] = {}
        self._edge_of_slot: list[Edge] = [(None, -1)] * (slots + 1)
        self._reference_counts = [0] * (slots + 1)
        # These are evicted in order: the oldest first, and children before their parents.
        self._free = OrderedDict.fromkeys(range(1, slots + 1))
        self.computed = [False] * (slots + 1)  # whether a slot's keys and values are in the KV cache

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def slots_needed(self, root: Hashable, ids: Sequence[int]) -> int:
        """Returns how many free slots a path of these tokens would take. What it shares with a live path takes none."""
        parent = root
        for shared, token in enumerate(ids):
            slot = self._slot_of_edge.get((parent, token), NO_SLOT)
            if self._reference_counts[slot] == 0:
                return len(ids) - shared
            parent = slot
        return 0

    def extend(self, root: Hashable, path: list[int], ids: Sequence[int]) -> None:
        """Appends a slot to `path` for each token."""
        for token in ids:
            parent = path[-1] if path else root
            edge = (parent, token)
            slot = self._slot_of_edge.get(edge, NO_SLOT)
            if slot == NO_SLOT:
                slot = self._evict_for(edge)
            else:
                self._free.pop(slot, None)
            self._reference_counts[slot] += 1
            path.append(slot)

    def token_in(self, slot: int) -> int:
        _, token = self._edge_of_slot[slot]
        return token

    def release(self, path: list[int]) -> None:
        for slot in reversed(path):
            self._reference_counts[slot] -= 1
            if self._reference_counts[slot] == 0:
                self._free[slot] = None

    def _evict_for(self, edge: Edge) -> int:
        """Gives the oldest free slot to `edge`, and returns it."""
        slot, _ = self._free.popitem(last=False)
        self._slot_of_edge.pop(self._edge_of_slot[slot], None)
        self._slot_of_edge[edge] = slot
        self._edge_of_slot[slot] = edge
        self.computed[slot] = False
        return slot
