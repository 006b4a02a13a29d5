"""Reads ELF objects, and refuses those with damaged tables, over which a loader would end the process."""

from __future__ import annotations

import struct
from typing import NamedTuple

MAGIC = b"\x7fELF"
_SYMBOL_TABLE, _STRINGS, _RELOCATIONS, _NO_BITS = 2, 3, 4, 8
_FUNCTION, _SECTION, _COMMON_TYPE, _THREAD_LOCAL, _INDIRECT = 2, 3, 5, 6, 10  # types of symbol
_GLOBAL, _HIDDEN, _LOADED = 1, 2, 2
_ABSOLUTE, _COMMON = 0xFFF1, 0xFFF2  # in the place of a symbol's section
_MOST_BYTES = 2**31


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_bytes: int


class Symbol(NamedTuple):
    name: str
    defined: bool
    is_function: bool


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("cannot load the image: the ELF object is cut short or damaged")


def _refuse(has: object, what: str) -> None:
    """For what the linker takes but does not set up, so that the code would go wrong in silence."""
    if has:
        raise ValueError(f"cannot load the image: it has {what}, which host kernels cannot use")


def sections(binary: bytes) -> list[Section]:
    if binary[:6] != MAGIC + b"\x02\x01":
        raise ValueError("cannot load the image: it is not a 64-bit little-endian ELF object")
    _require(len(binary) >= 64)
    segments, table, segment_bytes, segment_count, entry_bytes, count = struct.unpack_from("<32xQQ6x4H", binary)
    _require(entry_bytes == 64 and max(table + 64 * count, segments + segment_bytes * segment_count) <= len(binary))
    found = [Section(*struct.unpack_from("<IIQQQQIIQQ", binary, table + 64 * at)) for at in range(count)]
    # Kinds past the standard ones are a vendor's, and like _NO_BITS may take no room in the file.
    _require(all(each.offset + each.size <= len(binary) for each in found if each.kind != _NO_BITS and each.kind < 20))
    return found


def symbols(binary: bytes) -> list[Symbol]:
    """What a relocatable object exports and what it needs. llvmlite links by name, but cannot list names."""
    parts, found = sections(binary), []
    is_loaded: list[bool] = []  # for each symbol

    def text(table: int, start: int) -> str:
        _require(table < len(parts) and parts[table].kind == _STRINGS)
        strings = _contents(binary, parts[table])
        _require(start < len(strings) and not strings[0] and not strings[-1])
        return strings[start : strings.index(0, start)].decode(errors="replace")

    _require(parts and not any(parts[0]))
    names = [text(int.from_bytes(binary[62:64], "little"), part.name) for part in parts]
    for name, part in zip(names[1:], parts[1:], strict=True):
        _require(
            name
            and part.kind
            and not part.address
            and part.link < len(parts)
            and part.offset + part.size <= _MOST_BYTES
        )
        _require(_is_alignment(part.alignment))
        _refuse(name.startswith((".init_array", ".preinit_array", ".ctors")), "constructors")
        if part.kind in (_SYMBOL_TABLE, _RELOCATIONS):
            _require(part.entry_bytes == 24 and part.size % 24 == 0 and part.offset % 8 == 0)
        if part.kind == _SYMBOL_TABLE:
            _require(not is_loaded)
            for start, info, visibility, at, value, size in struct.iter_unpack("<IBBHQQ", _contents(binary, part)):
                placed = at == _ABSOLUTE or (at < len(parts) and value + size <= parts[at].size)
                _require(
                    _is_alignment(value) and size <= _MOST_BYTES
                    if at == _COMMON
                    else placed and info & 15 != _COMMON_TYPE
                )
                name = text(part.link, start)
                _refuse(info & 15 == _THREAD_LOCAL, f"the thread-local variable {name!r}")
                _refuse(info & 15 == _INDIRECT, f"the indirect function {name!r} (from ifunc or target_clones)")
                _require(name or not is_loaded or info == _SECTION)
                is_loaded.append(not 0 < at < len(parts) or bool(parts[at].flags & _LOADED))
                if info >> 4 >= _GLOBAL and visibility != _HIDDEN and name != "_GLOBAL_OFFSET_TABLE_":
                    _require(is_loaded[-1])
                    found.append(Symbol(name, at != 0, info & 15 == _FUNCTION))
    for part in parts:
        if part.kind == _RELOCATIONS:
            _require(part.target < len(parts) and parts[part.target].kind != _NO_BITS)
            for offset, _, symbol in struct.iter_unpack("<QII8x", _contents(binary, part)):
                _require(offset + 4 <= parts[part.target].size and symbol < len(is_loaded))
                _require(is_loaded[symbol] or not parts[part.target].flags & _LOADED)
    _require(len({symbol.name for symbol in found}) == len(found))
    return found


def _is_alignment(value: int) -> bool:
    return 0 < value <= 2**16 and not value & value - 1


def _contents(binary: bytes, section: Section) -> bytes:
    return binary[section.offset : section.offset + section.size]
