"""Calling a benchmark's function inside a seal of its own."""

import json
import os
import subprocess

from testbed.system.subprocesses import sealed, take_payload
from topology import seal


def in_seal(function, *arguments):
    with sealed("benchmarks.sealed", (function, arguments), stdout=subprocess.PIPE) as child:
        return json.loads(child.stdout.readlines()[-1])


if __name__ == "__main__":
    seal.enter()
    function, arguments = take_payload()
    print(json.dumps(function(*arguments)), flush=True)
    os._exit(0)
