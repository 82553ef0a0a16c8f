"""The CRC-32 of Ogg pages and MPEG table sections."""

import zlib

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def compute_crc32(data: bytes, initial_value: int = 0) -> int:
    """This is zlib's CRC with the opposite bit order and no final inversion. `initial_value` is 0 or 0xFFFFFFFF."""
    checksum = zlib.crc32(data.translate(_REVERSED_BITS), initial_value ^ 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return int.from_bytes(checksum.to_bytes(4, "little").translate(_REVERSED_BITS), "big")
