"""The adapter that puts a user's class behind the array interface, with a copy for each host."""

import copy
import inspect
import math
import operator
import pickle
import random
import sys
import types
import zlib
from collections.abc import Callable, MutableMapping, MutableSequence, MutableSet, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from detector.interface import MOST_BYTES, NEEDS, Arrays, Deployment, Detector, Peers, Recent, Traffic, TrainingData
from detector.plugins.check import no_class, no_score
from detector.plugins.guard import Guard, next_call
from detector.plugins.seeding import seed_all
from detector.plugins.tables import traffic_table, window_table
from detector.response.settings import ACTIONS
from detector.window import FEATURES
from notation import InputError, RunError

CALL_LIMIT_S, FIT_LIMIT_S = 5.0, 3600.0
MOST_SHARED = 64
_BYTES = bytes, bytearray, memoryview
_EXACT = 2**24  # a float32 holds every integer up to this
_CONTAINERS = MutableSequence, MutableMapping, MutableSet, np.ndarray


@dataclass(slots=True)
class Peer:
    host: str
    values: list[float]
    age: float  # seconds; 0 unless this window's message is missing and the one before stands in
    payload: bytes = b""


class Window(dict[str, float]):
    """The features by name, and what else a host knows of one window."""

    host: str
    time: float  # of the window's end, in seconds

    def __getattr__(self, name: str) -> Any:
        advice = f'; put needs = "{name}" in the class' if name in NEEDS else ""
        raise AttributeError(f"the window has no .{name}{advice}")


@dataclass
class _Host:
    user: Any
    previous: dict[str, Any]  # by peer: its message of the last window
    attributes: dict[str, Any]  # of the current Window
    features: dict[str, float] | None = None  # of the current Window, once they have been read


class Plugin(Detector):
    stepwise = True

    def __init__(self, use: str, options: dict[str, Any], seed: int = 0) -> None:
        super().__init__(options)
        file, _, self._name = use.rpartition(":")
        self._file, self._source = file, Path(file).read_bytes()
        self._guard, self._seed = Guard(file, self._name), seed
        self._wide: list[int] = []  # places in a message that hold a large integer, and take a second float32
        self._draws: tuple[int, ...] = ()  # with the count of starts, seeds what `share` and `score` draw
        self._starts = 0
        classes = {name: value for name, value in self._execute().items() if isinstance(value, type)}
        if self._name not in classes:
            raise no_class(file, self._name, classes)
        if not hasattr(classes[self._name], "score"):
            raise no_score(file, self._name)
        with self._guard(FIT_LIMIT_S):
            self._user = classes[self._name](**options)
            _own_containers(self._user)
            needs = getattr(self._user, "needs", None) or ()
        asked = [*needs] if isinstance(needs, list | tuple | set) else [needs]
        if not all(need in NEEDS for need in asked):
            advice = 'write "flows", "packets" or a list of both'
            raise InputError(f"{file}: {self._name}.needs is {needs!r:.60}; {advice}")
        self.needs = tuple(need for need in NEEDS if need in asked)
        self.acts = hasattr(classes[self._name], "act")

    def __getstate__(self) -> dict[str, Any]:
        """The source travels too: code pickled by value would lose the file name that errors need."""
        return vars(self) | {"_user": cloudpickle.dumps(self._user)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._execute()
        self._user = pickle.loads(self._user)

    def _execute(self) -> dict[str, Any]:
        module = types.ModuleType(f"detector_{zlib.crc32(self._source):08x}")
        module.__file__, sys.modules[module.__name__] = self._file, module
        seed_all(self._seed)  # the constructor and `fit` draw on from here, unless the user's code sets a seed
        with self._guard(FIT_LIMIT_S):
            exec(compile(self._source, self._file, "exec"), vars(module))
        return vars(module)

    def fit(self, training: TrainingData) -> None:
        self._window = training.window
        if hasattr(self._user, "fit"):
            more = self._further_arguments(training)
            tables = window_table(training.train()), window_table(training.validation())
            with self._guard(FIT_LIMIT_S):
                self._user.fit(*tables, **more)
        self._draws = random.getrandbits(64), int(np.random.randint(2**31))
        if hasattr(self._user, "share"):
            self._try_share(training)

    def _further_arguments(self, training: TrainingData) -> dict[str, Any]:
        """What the user's `fit` names after its two tables."""
        named, arguments = [*inspect.signature(self._user.fit).parameters][2:], {}
        for need in (need for need in NEEDS if need in named):
            if need not in self.needs:
                raise self._failure(self._user.fit, f'takes {need}; put needs = "{need}" in the class')
            arguments[need] = traffic_table(training.train(), need)
        if "peer_groups" in named:
            episode = training.train()[0]
            arguments["peer_groups"] = [[episode.names[row] for row in rows] for rows in episode.peer_groups()]
        return arguments

    def _try_share(self, training: TrainingData) -> None:
        """A first message, from a copy, settles the form of all."""
        episode = training.validation()[0]
        state = self._copies(episode.names[:1])
        self.see(0, next(episode.traffic()) if self.needs else (), state)
        [first] = self._messages(episode.windows[:1], state)
        if isinstance(first, bytes):
            self.shares_bytes = True
            return
        if len(first) > MOST_SHARED:
            problem = f"shares {len(first)} values; the limit is {MOST_SHARED}, so return bytes, as from .tobytes()"
            raise self._failure(self._user.share, problem)
        self._wide = [place for place, value in enumerate(first) if isinstance(value, int)]
        self.width = len(first) + len(self._wide)

    def depends_on(self) -> Any:
        """What the user's class declares, if anything."""
        with self._guard(CALL_LIMIT_S):
            return getattr(self._user, "depends_on", None)

    def save(self) -> Arrays:
        code = {"source": self._source, "pickle": cloudpickle.dumps(self._user)}
        facts = {"width": self.width, "wide": self._wide, "seed": self._seed, "draws": self._draws}
        facts["shares_bytes"] = self.shares_bytes
        saved = {name: np.frombuffer(content, np.uint8) for name, content in code.items()}
        return saved | {name: np.array(n, np.uint64) for name, n in facts.items()} | {"window": np.array(self._window)}

    def restore(self, saved: Arrays) -> None:
        self.width, self._wide, self._window = int(saved["width"]), saved["wide"].tolist(), float(saved["window"])
        self._seed, self._draws = int(saved["seed"]), tuple(saved["draws"].tolist())
        self.shares_bytes = bool(saved.get("shares_bytes", False))
        self._execute()
        with self._guard(FIT_LIMIT_S):
            self._user = pickle.loads(saved["pickle"].tobytes())

    def deployed(self, deployment: Deployment) -> Detector:
        """A run draws other numbers than the calibration did, and than a run with another seed."""
        running = object.__new__(Plugin)
        vars(running).update(vars(self), _draws=(*self._draws, deployment.seed))
        return running

    def start(self, names: Sequence[str]) -> np.ndarray:
        seed_all(self._draws, self._starts, *map(str, names))
        self._starts += 1
        return self._copies(names)

    def _copies(self, names: Sequence[str]) -> np.ndarray:
        return np.array([_Host(copy.deepcopy(self._user), {}, {"host": name}) for name in names])

    def see(self, window: int, traffic: Sequence[Traffic], state: np.ndarray) -> None:
        for row, host in enumerate(state):
            host.attributes["time"], host.features = (window + 1) * self._window, None
            for need in self.needs:  # a copy, since other detectors get the same table
                host.attributes[need] = traffic[row][need].copy().view(np.recarray)
            if traffic and "suspects" in traffic[row]:
                host.attributes["suspects"] = traffic[row]["suspects"].copy().view(np.recarray)[0]

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        if not hasattr(self._user, "share"):
            return super().share(windows, state)
        messages = self._messages(windows, state)
        if any(isinstance(message, bytes) != self.shares_bytes for message in messages):
            raise self._failure(self._user.share, "returned bytes in one window and numbers in another; keep to one")
        if self.shares_bytes:
            return np.array(messages, object)[:, None, None]
        return np.array([*map(self._pack, messages)], np.float32)[:, None]

    def _messages(self, windows: np.ndarray, state: np.ndarray) -> list[Any]:
        calls = [(host.user.share, window) for host, window in zip(state, _windows(windows, state), strict=True)]
        messages = self._call(calls, _message, "bytes or a list of finite numbers")
        if (longest := max(map(len, messages))) > MOST_BYTES:
            problem = f"returned a message of length {longest:,}; the limit is {MOST_BYTES:,} bytes"
            raise self._failure(self._user.share, f"{problem}, so share a sketch or a sample, or use zlib.compress")
        return messages

    def _pack(self, values: list[float]) -> list[float]:
        """The values, and then what float32 rounds off each wide one."""
        if len(values) != (count := self.width - len(self._wide)):
            raise self._failure(self._user.share, f"shared {len(values)} values, but {count} at first")
        if not self._wide and int not in map(type, values):
            return values
        remainders = {place: _rounded(values[place] - _rounded(values[place])) for place in self._wide}
        for place, value in enumerate(values):
            if isinstance(value, int) and _rounded(value) + remainders.get(place, 0) != value:
                advice = "split it into parts below 2**24, as divmod(n, 65536) does an address, or share float(n)"
                raise self._failure(self._user.share, f"shared the integer {value}, which would be rounded; {advice}")
        return [*values, *remainders.values()]

    def _unpack(self, messages: np.ndarray) -> list[Any]:
        if self.shares_bytes:
            return messages[:, 0].tolist()
        if not self._wide:
            return messages.tolist()
        values, remainders = np.split(messages.astype(np.float64), [-len(self._wide)], axis=1)
        values[:, self._wide] += remainders
        return values.tolist()

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        messages, calls = [*zip(peers.names, self._unpack(peers.values[:, 0]), strict=True)], []
        rows = zip(state, _windows(windows, state), peers.own.tolist(), peers.heard[:, 0].tolist(), strict=True)
        for host, window, own, heard in rows:
            heard[own] = False
            fresh = dict(compress(messages, heard))
            known = self._peers(fresh, 0.0)
            if len(fresh) < len(messages) - 1:
                known += self._peers(
                    {name: old for name, old in host.previous.items() if name not in fresh}, self._window
                )
            host.previous = fresh
            calls.append((host.user.score, window, known))
        return np.array(self._call(calls, _finite, "a finite number"))[:, None]

    def _peers(self, messages: dict[str, Any], age: float) -> list[Peer]:
        if self.shares_bytes:
            return [Peer(name, [], age, payload) for name, payload in messages.items()]
        return [Peer(name, values[:], age) for name, values in messages.items()]

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        if not hasattr(self._user, "explain"):
            return ""
        return self._call([(state[0].user.explain,)], _text, "a line of text")[0]

    def act(self, windows: np.ndarray, state: np.ndarray) -> list[str]:
        calls = [(host.user.act, window) for host, window in zip(state, _windows(windows, state), strict=True)]
        return self._call(calls, lambda action: ACTIONS[ACTIONS.index(action)], f"one of {', '.join(ACTIONS)}")

    def _call(self, calls: Sequence[tuple], check: Callable[[Any], Any], wanted: str) -> list[Any]:
        """Each is a method and its arguments."""
        results = []
        with self._guard(CALL_LIMIT_S):
            for method, *arguments in calls:
                next_call()
                results.append(method(*arguments))
        for number, result in enumerate(results):
            try:
                results[number] = check(result)
            except (TypeError, ValueError, OverflowError):
                raise self._failure(calls[number][0], f"returned {result!r:.60}; it must return {wanted}") from None
        return results

    def _failure(self, method: Any, problem: str) -> RunError:
        return RunError(f"{self._file}:{method.__code__.co_firstlineno}: {self._name}.{method.__name__} {problem}")


def _own_containers(user: Any) -> None:
    """Move the likes of `history = []` from the class to the object, or all simulated hosts would fill one list."""
    for kind in type(user).__mro__ if hasattr(user, "__dict__") else ():
        for name, value in vars(kind).items():
            if isinstance(value, _CONTAINERS) and not name.startswith("__") and getattr(user, name) is value:
                vars(user)[name] = value


def _finite(value: Any) -> float:
    if isinstance(value, str) or not math.fabs(value) < 3e38:  # what float32 can carry; false for NaN
        raise ValueError
    return float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _message(values: Any) -> bytes | list[float]:
    """Bytes; or floats, except that an integer too large for a float32 stays an int."""
    if isinstance(values, _BYTES):
        return bytes(values)
    return [number if -_EXACT <= (number := _finite(value)) <= _EXACT else _large(value) for value in values]


def _large(value: Any) -> float:
    try:
        return operator.index(value)
    except TypeError:
        return float(value)


def _rounded(value: float) -> float:
    return float(np.float32(value))


def _windows(windows: np.ndarray, state: np.ndarray) -> list[Window]:
    """New ones for each call, since the user's code may change them."""
    made = []
    for row, host in enumerate(state):
        host.features = host.features or dict(zip(FEATURES, windows[row, 0].tolist(), strict=True))
        made.append(Window(host.features))
        made[-1].__dict__ = host.attributes.copy()
    return made
