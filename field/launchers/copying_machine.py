"""Runs the neural Turing machine without argcomplete, and with the old name of attrs' `converter`."""

import runpy
import sys
from types import SimpleNamespace

import attr

sys.modules["argcomplete"] = SimpleNamespace(autocomplete=lambda parser: None)
attr.attrib = lambda convert=None, **options: attr.ib(converter=convert, **options)
runpy.run_path("train.py", run_name="__main__")
