import io
from fractions import Fraction

import av
import numpy as np
import pytest


@pytest.fixture(scope="session")
def encode_tracks():
    """Return a function that muxes tracks, each a list of (start in seconds, mono samples at 16 kHz)."""

    def encode(container_format, codec, tracks, sample_rate=16_000, video_s=0, options=None):
        with av.open(file := io.BytesIO(), "w", format=container_format, container_options=options) as container:
            streams = [container.add_stream(codec, rate=sample_rate, layout="mono") for _ in tracks]
            video_stream = container.add_stream("mpeg4", rate=2, width=16, height=16) if video_s else None
            packets = []
            for index in range(2 * video_s):
                image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
                image.pts = index
                packets += video_stream.encode(image)
            for stream, pieces in zip(streams, tracks, strict=True):
                # Encoders produce contiguous timestamps, so the packets are shifted afterwards.
                frame = av.AudioFrame.from_ndarray(np.hstack([samples for _, samples in pieces])[None], "flt", "mono")
                frame.sample_rate, frame.pts, frame.time_base = 16_000, 0, Fraction(1, 16_000)
                encoded_starts_s = np.cumsum([0, *(len(samples) / 16_000 for _, samples in pieces[:-1])])
                for packet in stream.encode(frame) + stream.encode(None):
                    index = max(np.searchsorted(encoded_starts_s, float(packet.pts * packet.time_base), "right") - 1, 0)
                    shift = round((pieces[index][0] - encoded_starts_s[index]) / packet.time_base)
                    packet.pts = packet.dts = packet.pts + shift
                    packets.append(packet)
            container.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))
        return file.getvalue()

    return encode
