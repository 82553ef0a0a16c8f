"""The file suffixes of recordings, and the formats of raw audio, which has no header."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from thinkomni.errors import AudioError

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 4_000, 768_000
MAX_CHANNELS = 32

# Each encoding is also the name of its FFmpeg demuxer.
RAW_ENCODINGS = ("s16le", "s16be", "s24le", "s32le", "f32le", "u8", "s8", "mulaw", "alaw")


@dataclass(frozen=True)
class RawFormat:
    """The format of interleaved samples without a header."""

    encoding: str
    sample_rate: int
    channel_count: int = 1

    def __post_init__(self) -> None:
        if self.encoding not in RAW_ENCODINGS:
            raise AudioError(f"encoding must be one of {', '.join(RAW_ENCODINGS)}, got {self.encoding!r}")
        if not MIN_SAMPLE_RATE <= self.sample_rate <= MAX_SAMPLE_RATE:
            raise AudioError(f"sample rate must be {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz, got {self.sample_rate}")
        if not 1 <= self.channel_count <= MAX_CHANNELS:
            raise AudioError(f"channels must be 1 to {MAX_CHANNELS}, got {self.channel_count}")

    def to_demuxer(self) -> "Demuxer":
        return Demuxer(self.encoding, {"sample_rate": str(self.sample_rate), "ch_layout": f"{self.channel_count}C"})


class Demuxer(NamedTuple):
    """An FFmpeg demuxer and its options."""

    name: str
    options: dict[str, str]


# The conventions of Asterisk's format modules, and of FreeSWITCH's mod_sndfile and mod_native_file.
TELEPHONY_DEMUXERS = {
    **dict.fromkeys(("mu", "mulaw", "pcmu", "ul", "ulaw", "ulw"), RawFormat("mulaw", 8_000).to_demuxer()),
    **dict.fromkeys(("al", "alaw", "alw", "pcma"), RawFormat("alaw", 8_000).to_demuxer()),
    **dict.fromkeys(("l16", "r8", "slin", "sln"), RawFormat("s16le", 8_000).to_demuxer()),
    **{f"sln{khz}": RawFormat("s16le", 1000 * khz).to_demuxer() for khz in (12, 16, 24, 32, 48, 96, 192)},
    "sln44": RawFormat("s16le", 44_100).to_demuxer(),
    **{f"r{bits}": RawFormat(f"s{bits}le", 1000 * bits).to_demuxer() for bits in (16, 24, 32)},
    **{f"g726-{8 * bits}": Demuxer("g726le", {"code_size": str(bits)}) for bits in (2, 3, 4, 5)},
    **{suffix: Demuxer(suffix, {}) for suffix in ("g722", "g729", "gsm")},
    "g723": Demuxer("g723_1", {}),
}
_SUFFIX_WITH_RATE = re.compile(r"(?:sln|r)\d+")
CONTAINER_SUFFIXES = frozenset(
    [
        "3g2",
        "3gp",
        "aac",
        "ac3",
        "aif",
        "aifc",
        "aiff",
        "amr",
        "ape",
        "asf",
        "au",
        "avi",
        "awb",
        "caf",
        "eac3",
        "flac",
        "flv",
        "m2ts",
        "m4a",
        "m4b",
        "m4v",
        "mka",
        "mkv",
        "mov",
        "mp2",
        "mp3",
        "mp4",
        "mpeg",
        "mpg",
        "mts",
        "mxf",
        "oga",
        "ogg",
        "ogv",
        "opus",
        "sph",
        "spx",
        "ts",
        "w64",
        "wav",
        "wav16",
        "wav49",
        "weba",
        "webm",
        "wma",
        "wmv",
        "wv",
    ]
)
AUDIO_SUFFIXES = CONTAINER_SUFFIXES.union(TELEPHONY_DEMUXERS)
# Programs disagree on the encoding or the sample rate of these, so they require a `RawFormat`.
AMBIGUOUS_RAW_SUFFIXES = frozenset(("pcm", "raw", "sb", "sw", "ub", "uw", *RAW_ENCODINGS)) - AUDIO_SUFFIXES


def select_raw_demuxer(suffix: str, raw_format: RawFormat | None) -> Demuxer | None:
    """Return the demuxer of a file without a header. `raw_format` applies unless it contradicts `suffix`."""
    conventional = TELEPHONY_DEMUXERS.get(suffix)
    if not raw_format:
        return conventional
    requested = raw_format.to_demuxer()
    if not conventional:
        return requested
    is_consistent = conventional.name == requested.name and (
        not _SUFFIX_WITH_RATE.fullmatch(suffix) or conventional.options["sample_rate"] == str(raw_format.sample_rate)
    )
    return requested if is_consistent else conventional


def get_suffix(name: str) -> str:
    """Return the suffix of `name` in lower case, without its dot."""
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""
