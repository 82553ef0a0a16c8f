"""Write the results of a layer study: `probe.json`, the plots, and a self-contained HTML report."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context

from thinkomni import manifest
from thinkomni.probe.plots import MAX_ATTACKS, plot_attacks, plot_features, plot_tsne
from thinkomni.probe.results import StudyResult
from thinkomni.utils.files import write_atomically, write_text_atomically
from thinkomni.utils.outputs import PNG_PLOT, OutputFormat

REPORT_FILE = "report.html"
CLIPS_FILE = "clips.jsonl"
_RESULTS_FILE = "probe.json"
OUTPUT_FORMATS = {
    REPORT_FILE: OutputFormat.from_header("a layer study's report", r"\s*<!doctype html>.*<title>Layer study: "),
    CLIPS_FILE: manifest.OUTPUT_FORMAT,
    _RESULTS_FILE: OutputFormat.from_header("a layer study's results", r'\{\s*"options":\s*\{\s*"encoder":'),
    **{f"{name}.png": PNG_PLOT for name in ("attacks", "tsne", "tsne-repeats", "features")},
}


def format_train_option(layers: Sequence[int]) -> str:
    return f"train --layers {','.join(map(str, layers))}"


def write_report(results: StudyResult, output_directory: Path) -> None:
    write_text_atomically(output_directory / _RESULTS_FILE, json.dumps(results, ensure_ascii=False))
    images = {}
    with rc_context({"text.parse_math": False}):  # attack names from the manifest may contain "$"
        figures = {"attacks": plot_attacks(results), "tsne": plot_tsne(results["tsne"], slice(1))}
        figures["tsne-repeats"] = plot_tsne(results["tsne"], slice(1, None))
        if results["alignment"]:
            figures["features"] = plot_features(results["alignment"])
        for name, figure in figures.items():
            with write_atomically(output_directory / f"{name}.png") as temporary_path:
                figure.savefig(temporary_path, dpi=110)
                images[name] = base64.b64encode(temporary_path.read_bytes()).decode()
    environment = Environment(loader=PackageLoader("thinkomni.probe"), autoescape=True, undefined=StrictUndefined)
    option = format_train_option(results["search"]["recommended"]["layers"])
    html = environment.get_template(REPORT_FILE).render(results, images=images, option=option, max_attacks=MAX_ATTACKS)
    write_text_atomically(output_directory / REPORT_FILE, html)
