"""Check a wheel. Run it outside the checkout, in an environment that has only that wheel and its `cpu` extra."""

import sys
import time
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

MAX_WHEEL_BYTES = 80_000_000


def reject_network_access(event: str, _: object) -> None:
    assert event not in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen"), event


wheel_path = Path(sys.argv[1])
size = wheel_path.stat().st_size
assert size <= MAX_WHEEL_BYTES, size
with ZipFile(wheel_path) as wheel:
    top_names = {name.partition("/")[0] for name in wheel.namelist()}
assert {name for name in top_names if not name.endswith(".dist-info")} == {"thinkomni"}, top_names
assert not find_spec("torch")

sys.addaudithook(reject_network_access)
start_time = time.perf_counter()
from thinkomni import Detector  # noqa: E402
from thinkomni.utils.assets import PACKAGED_SPEECH  # noqa: E402

result = Detector().screen(PACKAGED_SPEECH.with_name("fake-00.flac"), mode="explain")
assert result.rationale, result
print(f"The wheel has {size / 1e6:.1f} MB. It explained a clip in {time.perf_counter() - start_time:.1f} s, offline.")
