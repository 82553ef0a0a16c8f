"""Write a Matplotlib figure as an image and as vector graphics."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from thinkomni.utils.files import write_atomically
from thinkomni.utils.outputs import PNG_PLOT, OutputFormat
from thinkomni.utils.printable import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PDF_TRAILER_BYTES = 1 << 16


def _is_pdf_plot(path: Path) -> bool:
    """Matplotlib writes the document's metadata near the end of the file."""
    with path.open("rb") as file:
        is_pdf = file.read(5) == b"%PDF-"
        file.seek(max(path.stat().st_size - _PDF_TRAILER_BYTES, 0))
        return is_pdf and b"/Producer (Matplotlib" in file.read()


_FORMATS = {
    "png": PNG_PLOT,
    "svg": OutputFormat.from_header("a Matplotlib plot", r"<\?xml.*<dc:title>Matplotlib"),
    "pdf": OutputFormat("a Matplotlib plot", _is_pdf_plot),
}


def get_figure_formats(name: str) -> dict[str, OutputFormat]:
    """Return the formats of the files of `write_figure`, by file name."""
    return {f"{name}.{suffix}": output_format for suffix, output_format in _FORMATS.items()}


def write_figure(figure: "Figure", output_directory: Path, name: str) -> None:
    """Write `NAME.png`, `NAME.svg` and `NAME.pdf`."""
    from matplotlib import rc_context

    with rc_context({"pdf.fonttype": 42}):  # publishers reject the default Type 3 fonts
        for file_name in get_figure_formats(name):
            with write_atomically(output_directory / file_name) as temporary_path:
                figure.savefig(temporary_path, dpi=150)


def escape_plot_text(text: str) -> str:
    """Matplotlib parses text between dollar signs as a formula, and hides a label that starts with an underscore."""
    return re.sub("^_", " _", escape_unprintable(text).replace("$", r"\$"))
