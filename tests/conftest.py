import gc
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

from tests.command import ROOT, SMALL, ForkedCommand

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files that call the command line most go first, so that all workers end on quick ones."""
    calls = Counter(item.path for item in items if "testbed" in item.fixturenames)
    items.sort(key=lambda item: -calls[item.path])


def pytest_collection_finish():
    """A pass of the garbage collector over torch takes longer than some tests allow a detector for a call."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data; their terms forbid shipping them")
    return folder


@pytest.fixture(scope="session", autouse=True)
def model_cache(tmp_path_factory):
    """Empty at the start, so that training is tested too, shared by the workers, and never the user's."""
    own = tmp_path_factory.getbasetemp()
    os.environ["TESTBED_CACHE"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture(scope="session")
def testbed(tmp_path_factory):
    return ForkedCommand(tmp_path_factory)


@pytest.fixture(scope="session")
def small():
    return SMALL


@pytest.fixture(scope="session")
def make_site():
    from testbed.config.scenario import open_scenario
    from testbed.plan.site import open_site

    return lambda *settings, scenario=SMALL: open_site(open_scenario(Path(scenario), settings))


@pytest.fixture(scope="session")
def in_seal():
    """Call a function inside a fresh seal, and get its result."""
    import cloudpickle

    from topology import seal

    program = (
        "import os, pickle, sys; from topology import seal; seal.enter();"
        "sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)())); sys.stdout.flush(); os._exit(0)"
    )

    def call(function):
        command = seal.command([sys.executable, "-c", program])
        done = subprocess.run(command, input=cloudpickle.dumps(function), capture_output=True, cwd=ROOT, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        return cloudpickle.loads(done.stdout)

    return call
