"""Does the work of our sitecustomize if that has not run, and then gives way to the real Paddle."""

import os
import runpy
import sys
from importlib import import_module

if __name__ == "paddle":
    runpy.run_path(os.path.join(os.path.dirname(__file__), "sitecustomize.py"))["install"]()
    del sys.modules["paddle"]
    import_module("paddle")
