"""What Python objects held at one moment, and a quick test of whether they still do."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

ABSENT, _UNREAD = object(), object()

Slot = tuple[Any, Any, Any]  # An owner, a key and its value.
Contents = tuple[Any, list[Any]]


def _attribute(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # The second is an empty cell's.
        return ABSENT


class Snapshot:
    """Each method reads one thing, and keeps what it found the first time."""

    def __init__(self) -> None:
        self._attributes: dict[tuple[int, str], Slot] = {}
        self._entries: dict[tuple[int, Any], Slot] = {}
        self._tables: dict[int, Contents] = {}
        self._collections: dict[int, Contents] = {}
        self._sealed: tuple[int, Callable[[], bool]] | None = None

    def copy(self) -> "Snapshot":
        twin = Snapshot()
        twin._attributes, twin._entries = self._attributes.copy(), self._entries.copy()
        twin._tables, twin._collections = self._tables.copy(), self._collections.copy()
        twin._sealed = self._sealed
        return twin

    def attribute(self, owner: Any, name: str) -> Any:
        slot = owner, name, _attribute(owner, name)
        return self._attributes.setdefault((id(owner), name), slot)[2]

    def entry(self, table: dict[Any, Any], key: Any) -> Any:
        slot = table, key, dict.get(table, key, ABSENT)
        return self._entries.setdefault((id(table), key), slot)[2]

    def keys(self, table: dict[Any, Any]) -> list[Any]:
        return self._tables.setdefault(id(table), (table, list(dict.keys(table))))[1]

    def items(self, collection: Iterable[Any]) -> list[Any]:
        return self._collections.setdefault(id(collection), (collection, list(collection)))[1]

    def restore(self) -> None:
        """Undoes any change, but for the order of a dict's keys."""
        for owner, name, value in self._attributes.values():
            if not _same(_attribute(owner, name), value):
                delattr(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)
        added = ((t, k, ABSENT) for t, keys in self._tables.values() for k in t.keys() - keys)
        for table, key, value in (*self._entries.values(), *added):
            if not _same(dict.get(table, key, ABSENT), value):
                table.pop(key) if value is ABSENT else table.update({key: value})
        for collection, items in self._collections.values():
            if hasattr(collection, "clear") and not _all_same(list(collection), items):
                collection.clear()
                collection.update(items) if isinstance(collection, set) else collection.extend(
                    items
                )

    def comparison(self) -> Callable[[], bool]:
        """Says whether all that has been read so far is still the same."""
        size = len(self._attributes) + len(self._entries)
        size += len(self._tables) + len(self._collections)
        if self._sealed is None or self._sealed[0] != size:
            entries, tables, unread = self._entries.copy(), [], (None, None, _UNREAD)
            for identity, (table, keys) in self._tables.items():
                items: list[Any] = []
                for key in keys:
                    items += key, entries.pop((identity, key), unread)[2]
                tables.append((table, items))
            slots = list(self._attributes.values()), list(entries.values())
            comparison = Comparison(ABSENT, _UNREAD, *slots, tables, [*self._collections.values()])
            self._sealed = size, comparison.holds
        return self._sealed[1]


def _same(found: Any, expected: Any) -> bool:
    if found is expected or expected is _UNREAD:
        return True
    # A zero's sign matters, and equality does not see it.
    is_plain = type(found) in (int, str) or (type(found) is float and found != 0)
    return is_plain and type(found) is type(expected) and found == expected


def _all_same(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(map(_same, found, expected))


class PythonComparison:
    """What csrc/guards_module.cpp does, for an installation without native code."""

    def __init__(self, _absent: object, _unread: object, *contents: list[Any]) -> None:
        self._attributes, self._entries, self._tables, self._collections = contents

    def holds(self) -> bool:
        return (
            all(_same(_attribute(owner, name), value) for owner, name, value in self._attributes)
            and all(_same(dict.get(table, key, ABSENT), v) for table, key, v in self._entries)
            and all(
                _all_same([each for pair in dict.items(table) for each in pair], items)
                for table, items in self._tables
            )
            and all(_all_same(list(collection), items) for collection, items in self._collections)
        )


Comparison: Any = PythonComparison
with contextlib.suppress(ImportError):
    from fusedconv._guards import Comparison  # type: ignore[import-not-found, no-redef]
