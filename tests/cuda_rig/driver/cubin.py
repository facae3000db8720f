"""What the stand-in reads from a cubin, which is an ELF file."""

import ctypes
import struct

from attrs import frozen

_SECTION = struct.Struct("<IIQQQQIIQQ")
_REGISTER_COUNT, _FRAME_SIZE = 0x2F, 0x11


@frozen
class Cubin:
    arch: int
    ptx: str | None  # there only if it was compiled with -lineinfo
    registers: dict[str, int]
    frames: dict[str, int]


def _name(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode()


def read(address: int) -> Cubin:
    """The driver is given no length: the file's own tables say where it ends."""
    header = ctypes.string_at(address, 64)
    table, flags, count, names = struct.unpack_from("<QI8xHH", header, 40)
    rows = list(_SECTION.iter_unpack(ctypes.string_at(address + table, count * _SECTION.size)))
    titles = ctypes.string_at(address + rows[names][4], rows[names][5])
    places = {_name(titles, row[0]): (address + row[4], row[5]) for row in rows}

    def section(name: str) -> bytes:
        return ctypes.string_at(*places[name]) if name in places else b""

    # .nv.info is a list of attributes: a format, a kind, and two bytes that for format 4 are the length of more.
    info, symbols, strings = section(".nv.info"), section(".symtab"), section(".strtab")
    found, at = {_REGISTER_COUNT: {}, _FRAME_SIZE: {}}, 0
    while at < len(info):
        form, kind, length = struct.unpack_from("<BBH", info, at)
        if kind in found:
            symbol, value = struct.unpack_from("<II", info, at + 4)
            found[kind][_name(strings, *struct.unpack_from("<I", symbols, 24 * symbol))] = value
        at += 4 + (length if form == 4 else 0)

    arch = (flags >> 8 if header[8] >= 8 else flags) & 0xFF  # it moved in version 8 of the ABI
    ptx = section(".nv_debug_ptx_txt").replace(b"\0", b"\n").decode() or None
    return Cubin(arch, ptx, found[_REGISTER_COUNT], found[_FRAME_SIZE])
