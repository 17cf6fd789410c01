"""Runs the recurrent attention model, which imports tensorboard_logger even where it logs nothing."""

import runpy
import sys
from types import SimpleNamespace

sys.modules["tensorboard_logger"] = SimpleNamespace(configure=None, log_value=None)
runpy.run_path("main.py", run_name="__main__")
