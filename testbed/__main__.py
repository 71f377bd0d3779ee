import os
import sys

# `python -m` searches the working folder first, where a user's random.py or scapy.py would replace the library.
if not getattr(sys.flags, "safe_path", False):  # Python 3.10, which has no such flag, must reach the message below
    sys.path.append(sys.path.pop(0))

from importlib.util import find_spec
from pathlib import Path

# sudo resets PATH, and so tends to start a Python that lacks the libraries.
if missing := [name for name in ("typer", "pydantic", "numba", "polars", "tianshou") if not find_spec(name)]:
    own = Path(__file__).resolve().parents[1] / ".venv"
    python = str(own / "bin" / "python")
    if Path(python).exists() and Path(sys.prefix).resolve() != own.resolve():
        os.execv(python, [python, "-m", "testbed", *sys.argv[1:]])
    sys.exit(f"error: {sys.executable} has no {missing[0]}; run scripts/setup, or name the Python that has testbed")

from testbed.cli import main

main()
