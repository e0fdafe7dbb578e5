"""The trainer, from a plain clone: python training/train.py PHOTOS --out RUN"""

import importlib
import importlib.util
import sys
from pathlib import Path

PACKAGE = "progressive_inpaint"

# The clone's folder may have any name, so the package is loaded by its path.
if PACKAGE not in sys.modules:
    _spec = importlib.util.spec_from_file_location(
        PACKAGE, Path(__file__).resolve().parents[1] / "__init__.py"
    )
    assert _spec is not None and _spec.loader is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[PACKAGE])

if __name__ == "__main__":
    sys.exit(importlib.import_module(f"{PACKAGE}.cli").main(["train", *sys.argv[1:]]))
