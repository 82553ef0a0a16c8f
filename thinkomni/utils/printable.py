"""Make users' text safe to print."""

import re

# Control characters, line separators, bidirectional overrides and surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202d\u202e\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Escape only the characters that would corrupt a terminal, disguise a name or fail to encode."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
