"""Run end-to-end screening benchmarks, and print one JSON object per check. Requires a POSIX system.

python -m thinkomni.benchmarks.field MANIFEST --split test [--bundle DIR] [--checks hour needle] [--scale 0.1]
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from thinkomni import manifest
from thinkomni.audio.io import SAMPLE_RATE, write_audio
from thinkomni.benchmarks.scenarios import corruption, soak, streams
from thinkomni.benchmarks.scenarios.synthetic_calls import CallGenerator, generate_music
from thinkomni.detector import Detector
from thinkomni.edge.server.limits import Limits

Measurements = dict[str, Any]

CHECKS = ("hour", "files", "needle", "real", "stream", "startup", "soak", "corrupt")
_BOUNDARY_TOLERANCE_S = 0.2
_CPU_LIMIT_PER_FILE_S, _MEMORY_LIMIT_BYTES = 2, 4 * 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path, help="real and fake clips of speakers absent from the training set")
    parser.add_argument("--split", help="use only this split")
    parser.add_argument("--bundle", type=Path, metavar="DIR")
    parser.add_argument("--mode", help="screening mode; hour, files, startup and corrupt always use scan")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--scale", type=float, default=1, help="multiplier for durations and file counts")
    parser.add_argument("--tries", type=int, default=10, help="repetitions per measurement")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        checks = Checks(args, Path(directory))
        for name in args.checks:
            # Reseed, so that a check's audio does not depend on the other selected checks.
            checks.generator = CallGenerator(checks.clips, args.seed)
            print(json.dumps({"check": name, "scale": args.scale} | getattr(checks, name)()), flush=True)


class Checks:
    """One method per name in CHECKS."""

    generator: CallGenerator

    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args, self.directory = args, directory
        self.clips = [clip for clip in manifest.read(args.manifest) if args.split in (None, clip.split)]

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.args.bundle)

    def hour(self) -> Measurements:
        """Measure the speed and peak memory of a `scan` process on six minutes and on one hour of audio."""
        call, metrics = self.generator.make_real_call(360 * self.args.scale), {}
        for name, repeat_count in (("six_minutes", 1), ("hour", 10)):
            path = self.directory / f"{name}.flac"
            path.write_bytes(corruption.encode_as(np.tile(call, repeat_count), "flac"))
            elapsed_s, peak_mib, (record,), _ = self._run_scan(path)
            metrics[name] = {"times_real_time": record["duration"] / elapsed_s, "peak_memory_mib": peak_mib}
        memory_ratio = metrics["hour"]["peak_memory_mib"] / metrics["six_minutes"]["peak_memory_mib"]
        return {**metrics, "memory_ratio": memory_ratio}

    def files(self) -> Measurements:
        """Measure the speed of `scan` on one hour of audio as 1,000 files, through `screen` and through the server."""
        (directory := self.directory / "files").mkdir(exist_ok=True)
        call, file_count = self.generator.make_real_call(360 * self.args.scale), max(round(100 * self.args.scale), 1)
        contents = [corruption.encode_as(samples, "flac") for samples in np.array_split(call, file_count)] * 10
        for index, content in enumerate(contents):
            (directory / f"{index}.flac").write_bytes(content)
        elapsed_s = {
            "screen": self._run_scan(directory)[0],
            "server": soak.time_uploads(self._build_command("serve", "scan"), contents, self.args.clients),
        }
        duration_s = 10 * len(call) / SAMPLE_RATE
        return {"files": len(contents)} | {f"{name}_times_real_time": duration_s / s for name, s in elapsed_s.items()}

    def needle(self) -> Measurements:
        """Measure the detection and localisation of a 2 s forgery in ten minutes of one real speaker."""
        duration_s, boundary_errors, false_segment_count = max(600 * self.args.scale, 6), [], 0
        for _ in range(self.args.tries):
            call = self.generator.make_real_call(duration_s)
            start, end = self.generator.insert_forgery(call, 1, duration_s - 1)
            segments = self.detector.screen(call, SAMPLE_RATE, self.args.mode).segments
            hits = [segment for segment in segments if segment.start < end and segment.end > start]
            false_segment_count += len(segments) - len(hits)
            if hits:
                boundary_errors.append([round(hits[0].start - start, 2), round(hits[-1].end - end, 2)])
        localized_count = sum(max(map(abs, errors)) <= _BOUNDARY_TOLERANCE_S for errors in boundary_errors)
        counts = {"tries": self.args.tries, "found": len(boundary_errors), "both_ends_within_0.2_s": localized_count}
        return counts | {"false_segments": false_segment_count, "errors_s": boundary_errors}

    def real(self) -> Measurements:
        """Count the predicted labels of five-minute real calls under three channel conditions."""
        from thinkomni.data.channel import drop_packets, simulate_telephone

        duration_s, rng = 300 * self.args.scale, self.generator.rng

        def predict_label(condition: str) -> str:
            call = self.generator.make_real_call(duration_s, speaker_count=2 if condition == "troubled" else 1)
            if condition == "telephone":
                call = simulate_telephone(call)
            elif condition == "troubled":  # packet loss and hold music
                chunks = [drop_packets(chunk, rng) for chunk in np.array_split(call, max(duration_s // 10, 1))]
                chunks.insert(len(chunks) // 2, generate_music(duration_s / 10, rng) * call.std())
                call = np.concatenate(chunks)
            return self.detector.screen(call, SAMPLE_RATE, self.args.mode).label

        conditions = ("plain", "telephone", "troubled")
        return {name: Counter(predict_label(name) for _ in range(self.args.tries)) for name in conditions}

    def stream(self) -> Measurements:
        duration_s = max(streams.FORGERY_INTERVAL_S * self.args.tries * self.args.scale, 6)
        return streams.measure_streams(self.detector, self.clips, 1, duration_s, self.args.mode, self.args.seed)

    def startup(self) -> Measurements:
        """Measure the wall time of a `scan` process on 5 s of audio, after one warm-up run."""
        write_audio(path := self.directory / "five.wav", self.generator.make_real_call(5))
        elapsed_s = [self._run_scan(path)[0] for _ in range(self.args.tries + 1)][1:]
        return {"median_s": statistics.median(elapsed_s), "slowest_s": max(elapsed_s)}

    def soak(self) -> Measurements:
        """Compare the server's throughput under load with the library's, on the same clips and thread count."""
        duration_s, mode = 300 * self.args.scale, self.args.mode
        files = [self.clips[index].audio.read_bytes() for index in self.generator.rng.permutation(len(self.clips))[:64]]
        metrics = soak.run_soak_test(self._build_command("serve", mode), files, self.args.clients, duration_s)
        self.detector.warm_up(mode)
        batch, start_time = files * max(round(4 * self.args.scale), 1), time.monotonic()
        with ThreadPoolExecutor(Limits.workers) as pool:
            list(pool.map(lambda content: self.detector.screen(content, mode=mode), batch))
        baseline = len(batch) / (time.monotonic() - start_time)
        return metrics | {"library_a_second": baseline, "share_of_library": metrics["recordings_a_second"] / baseline}

    def corrupt(self) -> Measurements:
        """Screen corrupted files in one process, with limits on CPU time and address space."""
        (directory := self.directory / "corrupted").mkdir(exist_ok=True)
        file_count, samples = max(round(1000 * self.args.scale), 1), self.generator.make_real_call(1.5)
        for name, content in corruption.generate_corrupted_files(samples, file_count, self.args.seed):
            (directory / name).write_bytes(content)

        def set_resource_limits() -> None:
            resource.setrlimit(resource.RLIMIT_CPU, (30 + _CPU_LIMIT_PER_FILE_S * file_count,) * 2)
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT_BYTES,) * 2)

        elapsed_s, peak_mib, records, stderr = self._run_scan(directory, set_resource_limits)
        messages = [record["error"] for record in records if "error" in record]
        return {
            "files": file_count,
            "results": len(records) - len(messages),
            "of_them_with_warnings": sum("warnings" in record for record in records),
            "one_line_causes": sum("\n" not in message for message in messages),
            "stray_lines": [line for line in stderr.splitlines() if not line.startswith("warning: ")][:20],
            "seconds": elapsed_s,
            "peak_memory_mib": peak_mib,
        }

    def _build_command(self, name: str, mode: str | None) -> list[str]:
        options = [f"--{key}={value}" for key, value in (("bundle", self.args.bundle), ("mode", mode)) if value]
        return [sys.executable, "-m", "thinkomni", name, *options]

    def _run_scan(self, path: Path, preexec_fn: Callable[[], None] | None = None) -> tuple[float, float, list, str]:
        """Scan `path` in a subprocess. Return the wall time in seconds, peak RSS in MiB, result records and stderr."""
        command = [*self._build_command("screen", "scan"), "--json", str(path)]
        stdout_path, stderr_path = self.directory / "stdout", self.directory / "stderr"
        start_time, peak_bytes = time.monotonic(), 0
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            process = psutil.Popen(command, stdout=stdout, stderr=stderr, preexec_fn=preexec_fn)
        with process:
            # Poll the RSS, because the kernel's peak for a child includes the memory of its parent at the fork.
            while process.poll() is None:
                time.sleep(0.02)
                with suppress(psutil.Error):
                    peak_bytes = max(peak_bytes, process.memory_info().rss)
        elapsed_s = time.monotonic() - start_time
        if not (records := list(map(json.loads, stdout_path.read_text().splitlines()))):
            raise SystemExit(stderr_path.read_text())
        return elapsed_s, peak_bytes / 2**20, records, stderr_path.read_text()


if __name__ == "__main__":
    main()
