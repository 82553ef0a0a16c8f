"""The `thinkomni` command. Each subcommand is a module with `configure` and `run`, imported only when selected."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import thinkomni
from thinkomni.errors import ThinkOmniError, summarize_error

COMMANDS = {
    "screen": "classify recordings as real, fake or partly fake",
    "stream": "report forged spans in live audio",
    "serve": "screen over HTTP and WebSocket",
    "data import": "convert a corpus to a manifest",
    "data split": "split a manifest by speaker and generator",
    "data forge": "generate fake and partly fake clips from real ones",
    "data annotate": "write rationales for a manifest",
    "data filter": "drop rationale lines that do not match their audio",
    "probe": "find the encoder layers that best detect forgery",
    "train": "train a model in the three FMIL stages",
    "finetune": "adapt a model to your recordings, and write a calibrated bundle",
    "export": "convert a checkpoint to a 4-bit bundle",
    "calibrate": "fit a bundle's probabilities and thresholds to your audio",
    "evaluate": "score a model, or a file of predictions, against a manifest",
    "inspect": "describe a bundle and verify its files",
    "bench": "compare bundles with the 16-bit model",
    "pipeline": "run every step from a manifest to a benchmarked bundle",
    "agree": "check an export of the authors' checkpoint against their published answers",
    "doctor": "diagnose this installation and suggest fixes",
}

# Any package that is not listed is installed by the `train` extra.
_PACKAGE_EXTRAS = {"onnxruntime": "cpu", "pynvml": "gpu", "distributed": "cluster"}
_PACKAGE_EXTRAS |= dict.fromkeys(
    ("fastapi", "httpx2", "prometheus_client", "python_multipart", "starlette", "uvicorn"), "serve"
)


def main(argv: Sequence[str] | None = None) -> int:
    # The first pass only selects the command, so that no other command's dependencies are imported.
    root_parser = _build_parser()
    selection, _ = root_parser.parse_known_args(argv)
    command, parser = selection.command, selection.parser
    if command is None:
        if root_parser.parse_args(argv).version:
            print(importlib.import_module("importlib.metadata").version("thinkomni"))
        else:
            parser.print_help()
        return 0
    from thinkomni.utils.progress import log_heartbeat
    from thinkomni.utils.threads import configure_thread_pools

    with _log_to_stderr(), configure_thread_pools(), log_heartbeat(command):
        try:
            module = importlib.import_module(f"thinkomni.cli.{command.replace(' ', '_')}")
            parser.description = module.__doc__
            parser.add_argument("-h", "--help", action="help", help="show this help message and exit")
            module.configure(parser)
            return module.run(root_parser.parse_args(argv)) or 0
        except ThinkOmniError as error:
            message = str(error)
        except ModuleNotFoundError as error:
            if (package := str(error.name).partition(".")[0]) == "thinkomni":
                raise  # a broken import inside this package; no extra provides the module
            from thinkomni.utils.extras import format_install_hint

            message = f"'{command}' needs {error.name}: {format_install_hint(_PACKAGE_EXTRAS.get(package, 'train'))}"
        except BrokenPipeError:
            # Python would report the closed pipe again when it flushes stdout at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except OSError as error:
            message = f"{error.filename or command}: {summarize_error(error)}"
        except KeyboardInterrupt:
            return 130
    print(f"thinkomni: {message}", file=sys.stderr)
    return 1


def _build_parser() -> argparse.ArgumentParser:
    """Build the tree of subparsers without their options, which `main` adds to the selected one."""
    root_parser = argparse.ArgumentParser("thinkomni", description=thinkomni.__doc__)
    root_parser.add_argument("--version", action="store_true", help="print the version and exit")
    root_parser.set_defaults(command=None, parser=root_parser)
    subparsers = {"": root_parser.add_subparsers(title="commands, each with its own --help", metavar="COMMAND")}
    for command, summary in COMMANDS.items():
        group, _, name = command.rpartition(" ")
        if group not in subparsers:
            parser = subparsers[""].add_parser(group, help="import, split, forge, annotate or filter clips")
            parser.set_defaults(parser=parser)
            subparsers[group] = parser.add_subparsers(title="commands", metavar="COMMAND")
        parser = subparsers[group].add_parser(name, help=summary, add_help=False)
        parser.set_defaults(command=command, parser=parser)
    return root_parser


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)  # redraws any progress bar below the message


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the package's INFO and higher records. Propagation is off, so a root handler cannot duplicate them."""
    logger = logging.getLogger("thinkomni")
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler := _StderrHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
