"""Which slot of the cache holds which token. Tokens with the same history share a slot. No tensors here."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class Prefixes:
    """A trie of tokens. A path is a list of slots, from a root that stands for the weights that computed them.

    A slot that no path holds keeps its token until its room is needed. Slot 0 is never given out.
    """

    def __init__(self, slots: int) -> None:
        self._slots: dict[tuple[Hashable, int], int] = {}  # by parent and token
        self._keys: list[tuple[Hashable, int]] = [(None, -1)] * (slots + 1)
        self._users = [0] * (slots + 1)
        self._unused = OrderedDict.fromkeys(range(1, slots + 1))  # oldest first, and children before their parents
        self.computed = [False] * (slots + 1)

    @property
    def room(self) -> int:
        return len(self._unused)

    def cost(self, root: Hashable, ids: Sequence[int]) -> int:
        """The room that a path of these tokens would take."""
        parent = root
        for held, token in enumerate(ids):
            parent = self._slots.get((parent, token), 0)
            if not self._users[parent]:
                return len(ids) - held
        return 0

    def extend(self, root: Hashable, path: list[int], ids: Sequence[int]) -> None:
        for token in ids:
            key = (path[-1] if path else root, token)
            if slot := self._slots.get(key):
                self._unused.pop(slot, None)
            else:
                slot = self._unused.popitem(last=False)[0]
                self._slots.pop(self._keys[slot], None)
                self._slots[key], self._keys[slot], self.computed[slot] = slot, key, False
            self._users[slot] += 1
            path.append(slot)

    def token(self, slot: int) -> int:
        return self._keys[slot][1]

    def release(self, path: list[int]) -> None:
        for slot in reversed(path):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._unused[slot] = None
