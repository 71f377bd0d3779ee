"""Cells on a Dask cluster. Each worker runs them as this machine would, and sends the results back."""

import functools
import logging
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import yaml

from notation import InputError, RunError
from testbed.commands.bundle import Bundle, moved, pack
from testbed.commands.workers import Cell, Ending, Workers
from testbed.config.document import Document, Place, dump
from testbed.config.files import with_paths
from testbed.system import cache
from testbed.system.output_folder import publishing
from testbed.system.progress import View

try:
    import dask.config
    from distributed import Client, KilledWorker, Worker, WorkerPlugin, as_completed, get_worker
    from distributed.comm import get_address_host_port
    from distributed.utils import silence_logging_cmgr
except ImportError:
    raise RunError("--scheduler needs Dask; install it with: pip install distributed") from None

_EMULATION = {"testbed-emulation": 1}  # a resource, of which each worker has one
_CONNECT_S = 10
_SAME_RELEASE = "every worker needs the same Python and testbed as this machine"
_workers = Workers()  # a worker's, whose processes end with it


def run_on_cluster(cells: Sequence[Cell], address: str, view: View) -> Iterator[Ending]:
    """Each cell's files are in its folder by the time that it is yielded."""
    bundle, documents = pack(cell.written for cell in cells)
    with _connected(address) as client:
        view.say(f"Workers at {address}: {len(client.nthreads()) or 'none yet; waiting for one'}")
        with _explained(address):
            _allow_one_emulation(client)
        # The result of a task, unlike scattered data, outlives the workers that hold it.
        sent = client.submit(bytes, pickle.dumps(bundle), pure=False)
        # Dask is given only bytes and a lambda: a worker that lacks testbed then says so, where it would have died.
        running = {
            client.submit(
                lambda task, bundle: pickle.loads(task)(pickle.loads(bundle)),
                pickle.dumps(functools.partial(_run_remotely, replace(cell, written=written), cache.sources())),
                sent,
                pure=False,
                priority=-place,
                resources=_EMULATION if cell.engine == "emulate" else None,
            ): cell
            for place, (cell, written) in enumerate(zip(cells, documents, strict=True))
        }
        for future in as_completed(running, loop=client.loop):
            with _explained(address):
                try:
                    failure, files = future.result()
                except KilledWorker:
                    failure, files = "every worker that took it died; are they short of memory?", {}
            cell = running.pop(future)
            future.release()
            with publishing(cell.folder) as partial:
                for name, content in files.items():
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    (partial / name).write_bytes(content)
            yield cell, failure


@contextmanager
def _connected(address: str) -> Iterator[Client]:
    try:
        get_address_host_port(address, strict=True)
    except ValueError:
        raise InputError(f'--scheduler "{address}": not an address; write it as tcp://HOST:8786') from None
    with ExitStack() as stack:
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))  # what it would log with a traceback, it raises too
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))  # the bundle
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_S, set_as_default=False))
        except OSError:
            raise RunError(f"no scheduler answers at {address}; check the address, or run `dask scheduler`") from None
        yield client


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except CancelledError:
        raise RunError(f"the scheduler at {address} went away; start it again, and repeat the command") from None
    except Exception as error:
        problem = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise RunError(f"the cluster at {address} failed ({problem}); {_SAME_RELEASE}") from None


def _allow_one_emulation(client: Client) -> None:
    """On each worker, and on those that join later."""

    class OneEmulation(WorkerPlugin):  # local, so that it travels by value: a worker that could not load it would die
        name, idempotent = "testbed-emulation", True

        async def setup(self, worker: Worker) -> None:
            await worker.set_resources(**_EMULATION)

    client.register_plugin(OneEmulation())


def _run_remotely(cell: Cell, code: str, bundle: Bundle) -> tuple[str | None, dict[str, bytes]]:
    """On a worker: why the cell failed, if it did, and its files by name. Both speak of the sender's paths."""
    worker = get_worker()
    if code != cache.sources():
        raise RunError(f"worker {worker.address} has other code; {_SAME_RELEASE}, and a restart after a change")
    root = bundle.unpack(Path(worker.local_directory))
    with tempfile.TemporaryDirectory(dir=worker.local_directory) as scratch:
        failure = _workers.run(replace(cell, written=moved(cell.written, root), folder=Path(scratch)))
        if failure:
            return failure.replace(str(root), ""), {}
        files = {p.relative_to(scratch).as_posix(): p.read_bytes() for p in Path(scratch).rglob("*") if p.is_file()}
    for name in files:
        if name == "scenario.yaml" or name.startswith("scenarios/"):  # they may name files that were not copied
            saved = Document(yaml.safe_load(files[name]), {(): Place(name, root)})
            files[name] = dump(with_paths(saved, lambda _, file: file.removeprefix(str(root))).data).encode()
    return None, files | {name: files[name].replace(bytes(root), b"") for name in ("metrics.json", "report.html")}
