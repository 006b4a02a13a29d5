"""A graph that writes to an input is right only while its inputs share memory as they did when it was traced.

Dynamo does not check that, so calls that differ run the operators one by one, as they were written.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch


def guarded(
    compiled: Callable[..., Any], eager: Callable[..., Any], examples: Sequence[Any], is_written: Sequence[bool]
) -> Callable[..., Any]:
    if not any(is_written):
        return compiled
    places = [
        at
        for at, each in enumerate(examples)
        if isinstance(each, torch.Tensor) and each.layout is torch.strided and not each.is_nested
    ]
    # AOTAutograd merges inputs that overlap, and then its list is no longer by argument.
    is_merged = len(is_written) != len(examples)

    def sharing(args: Sequence[Any]) -> list[tuple[int, int, int]]:
        """Of each input in a storage that is shared and written: its position, the storage's, and its offset."""
        storages = [args[at].untyped_storage() for at in places]
        if len(set(storages)) == len(storages):
            return []
        uses, pairs = Counter(storages), list(zip(places, storages, strict=True))
        written = {storage: at for at, storage in pairs if uses[storage] > 1 and (is_merged or is_written[at])}
        return [(at, written[storage], args[at].storage_offset()) for at, storage in pairs if storage in written]

    traced = sharing(examples)
    return lambda *args: (compiled if sharing(args) == traced else eager)(*args)
