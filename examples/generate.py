"""`kvstream generate`, from a checkout. Try --help."""

import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.argv.insert(1, "generate")
runpy.run_module("kvstream_torch", run_name="__main__")
