"""Screening of a list of files, locally or on a cluster, and writing of the output files."""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path

from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.audio.io import RawFormat, decode_blocks, open_source
from thinkomni.detector import Detector
from thinkomni.edge.batch import SubmitFunction, open_journal, screen_batch, use_journal
from thinkomni.edge.engine import Engine
from thinkomni.edge.output import writers
from thinkomni.edge.output.summary import BatchSummary
from thinkomni.edge.screening.session import ScreeningSession
from thinkomni.errors import AnswerError, AudioError, DataError, ModelError, summarize_error
from thinkomni.result import ErrorRecord, ResultRecord
from thinkomni.utils.assets import DEFAULT_BUNDLE
from thinkomni.utils.files import check_writable, write_atomically
from thinkomni.utils.outputs import check_output_file
from thinkomni.utils.printable import escape_unprintable
from thinkomni.utils.progress import tqdm

_WRITERS = {
    "csv": writers.write_csv,
    "summary-csv": writers.write_summary_csv,
    "labels": writers.write_audacity,
    "rttm": writers.write_rttm,
}
# Results are collected in order, so a deep queue keeps the other threads busy while a long file blocks the output.
_PREFETCH_PER_THREAD = 16

_FileOutput = tuple[ResultRecord, str | None]  # the record, and its section of the HTML report
_worker_lock = threading.Lock()


@dataclass(frozen=True)
class ScreeningConfig:
    """Stored in the journal's settings file, and sent to cluster workers, each of which opens the detector once."""

    bundle: str | None
    device: str
    mode: str | None
    threshold: float | None
    channels: tuple[int, ...] | None = None

    def open_detector(self) -> Detector:
        detector = Detector(self.bundle, self.device, self.threshold)
        detector.engine.resolve_mode(self.mode)
        return detector


@dataclass(frozen=True)
class BatchOptions:
    config: ScreeningConfig
    output_paths: dict[str, Path]  # keyed as `writers.OUTPUT_FORMATS`
    journal_path: Path | None = None
    scheduler_address: str | None = None
    raw_format: RawFormat | None = None


@dataclass
class Batch:
    """Screens recordings with one loaded model, and keeps what the summary and the output files need."""

    submit: SubmitFunction
    prefetch_count: int
    on_record: Callable[[ResultRecord], None]
    output_paths: dict[str, Path]
    report_sections: list[str] | None
    summary: BatchSummary = field(default_factory=BatchSummary)
    has_unwritten_records: bool = False
    _records: dict[str, ResultRecord] = field(default_factory=dict)  # the latest of each recording

    def screen_recordings(self, names: Iterable[str]) -> None:
        for record in screen_batch(names, self.submit, self.prefetch_count):
            self.summary.add_record(record)
            if self.output_paths:
                self._records[record["audio"]], self.has_unwritten_records = record, True
            self.on_record(record)

    def write_outputs(self) -> None:
        """Replace the output files, unless they already have every record."""
        for kind, path in self.output_paths.items() if self.has_unwritten_records else ():
            content = _render_output(kind, list(self._records.values()), self.report_sections or [])
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        self.has_unwritten_records = False


def screen_files(
    names: Sequence[str], options: BatchOptions, on_record: Callable[[ResultRecord], None]
) -> BatchSummary:
    if "labels" in options.output_paths and len(names) > 1:
        raise DataError(f"--labels requires one recording, got {len(names)}; use --csv or --rttm")
    if ("report" in options.output_paths or "-" in names) and (options.journal_path or options.scheduler_address):
        raise DataError("--output and --scheduler cannot be combined with --report or with - (stdin)")
    with open_batch(options, on_record, len(names)) as batch:
        batch.screen_recordings(names)
    batch.write_outputs()
    return batch.summary


@contextmanager
def open_batch(
    batch_options: BatchOptions,
    on_record: Callable[[ResultRecord], None],
    file_count: int | None = None,
    skips_stored_records: bool = False,
) -> Iterator[Batch]:
    """Check the output paths, then open the model and the journal.

    With `skips_stored_records`, `on_record` is not called for a result that is reused from the journal.
    """
    config, output_paths, raw_format = batch_options.config, batch_options.output_paths, batch_options.raw_format
    journal_path, scheduler_address = batch_options.journal_path, batch_options.scheduler_address
    for kind, path in output_paths.items():
        check_output_file(path, writers.OUTPUT_FORMATS[kind])
    for path in filter(None, [*output_paths.values(), journal_path]):
        check_writable(path)
    report_sections: list[str] | None = [] if "report" in output_paths else None
    skipped_names: set[str] = set()

    def report_record(record: ResultRecord) -> None:
        with bar.get_lock():  # other threads redraw the bar
            if record["audio"] not in skipped_names:
                bar.clear()
                on_record(record)
            skipped_names.discard(record["audio"])
            bar.update()

    with ExitStack() as stack:
        bar = tqdm(desc="screening", total=file_count, unit=" files", delay=1, leave=False, disable=None, miniters=0)
        stack.enter_context(bar)
        if scheduler_address:
            from thinkomni.edge.cluster import connect_cluster

            model_fingerprint = compute_model_fingerprint(Path(config.bundle or DEFAULT_BUNDLE))
            required_fingerprint = model_fingerprint if journal_path else None
            job = partial(_screen_on_worker, config, required_fingerprint, raw_format)
            submit, prefetch_count = stack.enter_context(connect_cluster(scheduler_address, job))
        else:
            screener = _LocalScreener(config.open_detector().engine, config, raw_format, bar, report_sections)
            model_fingerprint = compute_model_fingerprint(Path(config.bundle or DEFAULT_BUNDLE))
            submit, prefetch_count = stack.enter_context(closing(screener)).submit, screener.prefetch_count
        if journal_path:
            options = {name: value for name, value in asdict(config).items() if name != "channels" or value}
            settings = options | {"bundle": model_fingerprint}
            legacy_settings = options | {"bundle": config.bundle or model_fingerprint}
            journal = stack.enter_context(open_journal(journal_path, settings, legacy_settings))
            submit = use_journal(journal, submit, raw_format, skipped_names.add if skips_stored_records else None)
        yield Batch(submit, prefetch_count, report_record, output_paths, report_sections)


def _render_output(kind: str, records: list[ResultRecord], report_sections: list[str]) -> bytes:
    if kind == "report":
        from thinkomni.edge.output.html_report import render_page

        return render_page(report_sections).encode()
    _WRITERS[kind](buffer := io.StringIO(newline=""), records)
    return buffer.getvalue().encode("utf-8-sig" if kind.endswith("csv") else "utf-8")


def _to_error_record(name: str, error: AudioError | AnswerError | OSError) -> ErrorRecord:
    if isinstance(error, AnswerError):
        return {"audio": name, "error": f"{name}: the model failed: {error}", "no_answer": True}
    if isinstance(error, IsADirectoryError):
        return {"audio": name, "error": f"{name}: contains no audio or video files"}
    if isinstance(error, OSError):
        return {"audio": name, "error": f"{name}: cannot be read: {summarize_error(error)}"}
    return {"audio": name, "error": str(error)}


def _screen_on_worker(
    config: ScreeningConfig, required_fingerprint: str | None, raw_format: RawFormat | None, path: Path, name: str
) -> ResultRecord:
    with _worker_lock:
        model_fingerprint = compute_model_fingerprint(Path(config.bundle or DEFAULT_BUNDLE))
        if required_fingerprint not in (None, model_fingerprint):
            model_name = config.bundle or "the default model"
            raise ModelError(f"{model_name}: differs between a worker and the client, so --output would mix models")
        detector = _open_cached_detector(config, model_fingerprint)
    try:
        result = detector.screen(path, mode=config.mode, name=name, raw_format=raw_format, channels=config.channels)
        return result.to_dict()
    except (AudioError, AnswerError) as error:
        return _to_error_record(name, error)


@lru_cache(maxsize=1)
def _open_cached_detector(config: ScreeningConfig, model_fingerprint: str) -> Detector:
    """`model_fingerprint` is in the cache key because workers outlive a run, and the bundle may be replaced."""
    return config.open_detector()


class _LocalScreener:
    """Screens several files at a time, if the engine gains from it. Call its methods from one thread."""

    def __init__(
        self,
        engine: Engine,
        config: ScreeningConfig,
        raw_format: RawFormat | None,
        progress_bar: tqdm,
        report_sections: list[str] | None,
    ) -> None:
        """If `report_sections` is a list, each file's section of the HTML report is appended to it."""
        self._engine, self._config, self._raw_format, self._progress_bar = engine, config, raw_format, progress_bar
        self._report_sections = report_sections
        thread_count = max(engine.concurrency, engine.worker_count)
        self.prefetch_count = _PREFETCH_PER_THREAD * (thread_count - 1)
        self._executor = ThreadPoolExecutor(thread_count, "file")
        self._cancellations: dict[Future[_FileOutput], threading.Event] = {}

    def submit(self, name: str) -> Callable[[], ResultRecord]:
        session = ScreeningSession(self._engine, self._config.mode, channels=self._config.channels)
        get_output = partial(self._screen_file, session, name)
        # A read from a pipe can block indefinitely, and Ctrl-C interrupts only the main thread.
        if self.prefetch_count and name != "-" and os.path.isfile(name):  # noqa: PTH113  Path.is_file may raise
            future = self._executor.submit(get_output)
            self._cancellations[future] = session.cancellation
            get_output = partial(self._wait_for_output, future)

        def wait_for_result() -> ResultRecord:
            record, section = get_output()
            if section and self._report_sections is not None:
                self._report_sections.append(section)
            return record

        return wait_for_result

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        for cancellation in self._cancellations.values():
            cancellation.set()
        self._executor.shutdown()

    def _wait_for_output(self, future: Future[_FileOutput]) -> _FileOutput:
        while not future.done():
            for finished in wait(self._cancellations, return_when=FIRST_COMPLETED).done:
                del self._cancellations[finished]
                finished.result()  # an exception in a later file ends the batch without waiting for this one
        self._cancellations.pop(future, None)
        return future.result()

    def _screen_file(self, session: ScreeningSession, name: str) -> _FileOutput:
        def show_progress(seconds: float) -> None:
            postfix = f"{writers.format_timestamp(seconds)} into {escape_unprintable(Path(name).name)}"
            self._progress_bar.set_postfix_str(postfix, refresh=False)
            self._progress_bar.update(0)

        if renders_report := self._report_sections is not None:
            from thinkomni.edge.output.html_report import render_error, render_section
        try:
            with open_source(sys.stdin.buffer if name == "-" else name) as file:
                blocks = decode_blocks(file, session.warnings.append, name=name, raw_format=self._raw_format)
                result = session.run(name, blocks, show_progress)
                if not renders_report:
                    return result.to_dict(), None
                return result.to_dict(), render_section(result, file, session.raise_if_cancelled, self._raw_format)
        except (AudioError, AnswerError, OSError) as error:
            record = _to_error_record(name, error)
        return record, render_error(record["error"]) if renders_report else None
