"""Classify speech as real, fake or partly fake, localise the forged spans, and explain the result."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thinkomni.detector import Detector
    from thinkomni.errors import ThinkOmniError
    from thinkomni.result import Result

__all__ = ["Detector", "Result", "ThinkOmniError"]

_MODULE_BY_NAME = {"Detector": "detector", "Result": "result", "ThinkOmniError": "errors"}


def __getattr__(name: str) -> object:
    # Import lazily, so that `thinkomni --help` loads no third-party package.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'thinkomni' has no attribute {name!r}")
    return getattr(importlib.import_module(f"thinkomni.{_MODULE_BY_NAME[name]}"), name)
