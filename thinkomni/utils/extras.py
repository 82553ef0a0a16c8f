"""Installation hints for the package's extras."""

import sys
from importlib import metadata

RUNTIME_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
"""These install the same files, so uninstalling one breaks the other."""


def is_installed(package: str) -> bool:
    return any(True for _ in metadata.distributions(name=package))


def format_install_hint(extra: str) -> str:
    """Return the pip command that installs `extra` for this interpreter. It requires no source checkout."""
    pip = f'"{sys.executable}" -m pip' if " " in sys.executable else f"{sys.executable} -m pip"
    has_conflict = extra == "gpu" and is_installed(RUNTIME_PACKAGES[0])
    uninstall = f"{pip} uninstall {' '.join(filter(is_installed, RUNTIME_PACKAGES))}, then " if has_conflict else ""
    return f'run {uninstall}{pip} install "thinkomni[{extra}]"'
