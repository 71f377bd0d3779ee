"""Each path timed beside its peer, in one run: sudo .venv/bin/python -m benchmarks [NAME...] [--json FILE]"""
