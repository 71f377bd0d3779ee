"""The adapter that puts a user's class behind the array interface, with a copy for each host."""

import copy
import math
import pickle
import signal
import sys
import time
import traceback
import types
import zlib
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from detector.interface import Course, Detector, Episode, Peers
from detector.window import FEATURES
from notation import InputError, RunError, suggest

CALL_LIMIT_S, FIT_LIMIT_S = 5.0, 3600.0
MOST_SHARED = 64
_CONTAINERS = MutableSequence, MutableMapping, MutableSet, np.ndarray


@dataclass(slots=True)
class Peer:
    host: str
    values: list[float]
    age: float  # seconds; 0 unless this window's message is missing and the one before stands in


class _Hung(BaseException):
    """Not an Exception, so that the user's own handlers do not swallow it."""

    began = limit = 0.0  # of the call that is under way


@dataclass
class _Host:
    user: Any
    previous: dict[str, list[float]]


class Plugin(Detector):
    stepwise = True

    def __init__(self, use: str, options: dict[str, Any]) -> None:
        super().__init__(options)
        file, _, self._name = use.rpartition(":")
        self._file, self._source = file, Path(file).read_bytes()
        classes = {name: value for name, value in self._execute().items() if isinstance(value, type)}
        if self._name not in classes:
            raise InputError(f'{file}: no class "{self._name}"; {suggest(self._name, classes)}')
        if not hasattr(classes[self._name], "score"):
            raise InputError(f"{file}: {self._name} needs a method score(self, window, peers)")
        with self._guard(FIT_LIMIT_S):
            self._user = classes[self._name](**options)
            _own_containers(self._user)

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
        with self._guard(FIT_LIMIT_S):
            exec(compile(self._source, self._file, "exec"), vars(module))
        return vars(module)

    def fit(self, course: Course) -> None:
        self._window = course.window
        if hasattr(self._user, "fit"):
            tables = _table(course.train()), _table(course.validation())
            with self._guard(FIT_LIMIT_S):
                self._user.fit(*tables)
        if hasattr(self._user, "share"):
            sample = dict(zip(FEATURES, course.validation()[0].windows[0, 0].tolist(), strict=True))
            self.width = len(self._call([(copy.deepcopy(self._user).share, sample)], list)[0])
            if self.width > MOST_SHARED:
                raise self._failure(self._user.share, f"shares {self.width} values; the limit is {MOST_SHARED}")

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.array([_Host(copy.deepcopy(self._user), {}) for _ in names])

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        if not hasattr(self._user, "share"):
            return super().share(windows, state)
        shared = self._call([(host.user.share, row) for host, row in zip(state, _rows(windows), strict=True)], _floats)
        for values in shared:
            if len(values) != self.width:
                raise self._failure(self._user.share, f"shared {len(values)} values, but {self.width} at first")
        return np.array(shared, np.float32)[:, None]

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        messages, calls = [*zip(peers.names, peers.values[:, 0].tolist(), strict=True)], []
        rows = zip(state, _rows(windows), peers.own.tolist(), peers.heard[:, 0].tolist(), strict=True)
        for host, window, own, heard in rows:
            heard[own] = False
            fresh = dict(compress(messages, heard))
            known = [Peer(name, values[:], 0.0) for name, values in fresh.items()]
            if len(fresh) < len(messages) - 1:
                known += [Peer(name, old[:], self._window) for name, old in host.previous.items() if name not in fresh]
            host.previous = fresh
            calls.append((host.user.score, window, known))
        return np.array(self._call(calls, _finite))[:, None]

    def _call(self, calls: Sequence[tuple], check: Callable[[Any], Any]) -> list[Any]:
        """Each is a method and its arguments."""
        results = []
        with self._guard(CALL_LIMIT_S):
            for method, *arguments in calls:
                _Hung.began = time.monotonic()
                results.append(method(*arguments))
        for number, result in enumerate(results):
            try:
                results[number] = check(result)
            except (TypeError, ValueError, OverflowError):
                wanted = "a finite number" if check is _finite else "a list of finite numbers"
                raise self._failure(calls[number][0], f"returned {result!r:.60}; it must return {wanted}") from None
        return results

    def _failure(self, method: Any, problem: str) -> RunError:
        return RunError(f"{self._file}:{method.__code__.co_firstlineno}: {self._name}.{method.__name__} {problem}")

    @contextmanager
    def _guard(self, limit: float) -> Iterator[None]:
        """Turns whatever goes wrong in the user's code into an error with its name and line."""
        if signal.getsignal(signal.SIGALRM) is not _interrupt:
            signal.signal(signal.SIGALRM, _interrupt)
        _Hung.began, _Hung.limit = time.monotonic(), limit
        signal.setitimer(signal.ITIMER_REAL, limit, limit / 10)
        try:
            yield
        except (Exception, SystemExit, _Hung) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._file
            ]
            line = lines[-1] if lines else getattr(error, "lineno", 1)
            problem = f"hung for {limit:g} s" if isinstance(error, _Hung) else f"raised {type(error).__name__}: {error}"
            raise RunError(f"{self._file}:{line}: {self._name} {problem}") from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _own_containers(user: Any) -> None:
    """Move the likes of `history = []` from the class to the object, or all simulated hosts would fill one list."""
    for kind in type(user).__mro__ if hasattr(user, "__dict__") else ():
        for name, value in vars(kind).items():
            if isinstance(value, _CONTAINERS) and not name.startswith("__") and getattr(user, name) is value:
                vars(user)[name] = value


def _interrupt(*_: object) -> None:
    if time.monotonic() - _Hung.began >= _Hung.limit:
        raise _Hung


def _finite(value: Any) -> float:
    if isinstance(value, str) or not math.fabs(value) < 3e38:  # what float32 can carry; false for NaN
        raise ValueError
    return float(value)


def _floats(values: Any) -> list[float]:
    return [*map(_finite, values)]


def _rows(windows: np.ndarray) -> list[dict[str, float]]:
    return [dict(zip(FEATURES, row, strict=True)) for row in windows[:, 0].tolist()]


def _table(episodes: Sequence[Episode]) -> Any:
    import polars as pl  # here, because live agents fork, and its threads do not survive that

    return pl.concat(
        pl.DataFrame(
            {
                "episode": np.full(e.label.size, number),
                "host": np.repeat(e.names, e.label.shape[1]),
                "window": np.tile(np.arange(e.label.shape[1]), len(e.names)),
                "label": np.sign(e.label).ravel(),
                **dict(zip(FEATURES, e.windows.reshape(-1, len(FEATURES)).T.astype(np.float64), strict=True)),
            }
        ).filter(pl.col("label") >= 0 if (e.label >= 0).any() else True)
        for number, e in enumerate(episodes)
    )
