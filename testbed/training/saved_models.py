"""A model's folder: what it holds, and whether it fits a scenario. docs/saved-models.md describes the format.

Nothing here unpickles. A model of any format that was ever written must go on opening.
"""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from detector.interface import Arrays
from detector.settings import Choice
from detector.window import FEATURES
from notation import SettingError, Settings
from testbed.config.files import MODEL_ARRAYS, MODEL_DESCRIPTION, MODEL_SOURCE, identity
from testbed.engine.models import Calibration, Method
from testbed.plan.site import Site
from testbed.system.version import __version__

FORMAT = 1
_PLUGIN = "plugin:"  # and then the class's name

Recipe = tuple[str, dict[str, Any]]  # a detector, and the options that shape what it learns


class Description(Settings):
    """What model.json holds."""

    format: Literal[1]
    written_by: str
    detector: str
    options: dict[str, Any]
    hash: str
    features: list[str]
    window_s: float
    threshold: float
    calibrated_by: Method
    calibrated_on_s: float
    false_alerts_per_s: float
    peer_groups: list[list[str]]
    learned_graph: bool
    arrays_sha256: str

    @property
    def calibration(self) -> Calibration:
        return Calibration(self.threshold, self.calibrated_by, self.calibrated_on_s)


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    description: Description
    arrays: Arrays
    same_peers: bool  # as in the scenario that it was opened for


def recipe(choice: Choice) -> Recipe:
    """Files that a user's options name count by their contents."""
    if choice.entry:
        return choice.use, choice.options().model_dump(mode="json", exclude={"vet"})
    options = identity(choice)[0]["detectors"]["run"]
    return _PLUGIN + options.pop("use").rpartition(":")[2], options


def model_files(
    site: Site, name: str, made: Recipe, key: str, calibration: Calibration, arrays: Arrays
) -> dict[str, bytes]:
    """By name."""
    arrays, files, packed = dict(arrays), {}, io.BytesIO()
    if "source" in arrays:
        files[MODEL_SOURCE] = arrays.pop("source").tobytes()
    np.savez(packed, allow_pickle=False, **arrays)
    description = Description(
        format=FORMAT,
        written_by=f"testbed {__version__}",
        detector=made[0],
        options=made[1],
        hash=key,
        features=list(FEATURES),
        window_s=site.window,
        threshold=calibration.threshold,
        calibrated_by=calibration.method,
        calibrated_on_s=calibration.seconds,
        false_alerts_per_s=site.scenario.detectors.false_alerts,
        peer_groups=_peer_groups(site, name),
        learned_graph=site.scenario.gossip.graph == "learned",
        arrays_sha256=hashlib.sha256(packed.getvalue()).hexdigest(),
    )
    text = description.model_dump_json(indent=1) + "\n"
    return files | {MODEL_DESCRIPTION: text.encode(), MODEL_ARRAYS: packed.getvalue()}


def open_models(site: Site) -> dict[str, SavedModel]:
    """Those of `detectors.load`. One that does not fit the scenario is refused."""
    settings, models = site.scenario.detectors, {}
    for choice in (choice for choice in settings.run if choice.label in settings.load):
        folder = settings.load[choice.label]
        try:
            description, arrays = _read(folder)
            same_peers = _peer_groups(site, choice.label) == description.peer_groups
            same_peers &= description.learned_graph == (site.scenario.gossip.graph == "learned")
            models[choice.label] = saved = SavedModel(folder, description, arrays, same_peers)
            _check_detector(saved, choice)
            _check_site(saved, choice, site)
            if choice.label not in settings.thresholds:
                _check_threshold(saved, choice.label, site)
        except _Refusal as refusal:
            raise SettingError(f"detectors.load.{choice.label}", f"{folder}: {refusal}") from None
    return models


class _Refusal(Exception):
    pass


def _peer_groups(site: Site, name: str) -> list[list[str]]:
    placed = site.placed(name)
    groups = [sorted(site.names[agent] for agent in members if placed[agent]) for members in site.peer_groups]
    return sorted(filter(None, groups))


def _read(folder: Path) -> tuple[Description, Arrays]:
    again = "copy the model's folder again"
    try:
        written, packed = json.loads((folder / MODEL_DESCRIPTION).read_bytes()), (folder / MODEL_ARRAYS).read_bytes()
        if isinstance(written, dict) and isinstance(written.get("format"), int) and written["format"] > FORMAT:
            raise _Refusal(f"it was written in format {written['format']} by a later release; upgrade testbed")
        description = Description.model_validate(written)
    except OSError as error:
        raise _Refusal(f"cannot read {Path(error.filename).name} ({error.strerror}); {again}") from None
    except ValidationError as invalid:
        where, problem = ".".join(map(str, invalid.errors()[0]["loc"])), invalid.errors()[0]["msg"]
        raise _Refusal(f"{MODEL_DESCRIPTION} is damaged ({where}: {problem}); {again}") from None
    except (ValueError, RecursionError) as error:
        raise _Refusal(f"{MODEL_DESCRIPTION} is not JSON ({error}); {again}") from None
    if hashlib.sha256(packed).hexdigest() != description.arrays_sha256:
        raise _Refusal(f"{MODEL_ARRAYS} is damaged, or belongs to another model; {again}")
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(packed), allow_pickle=False) as archive:
            assert archive.zip
            if sum(member.file_size for member in archive.zip.infolist()) > len(packed):
                raise ValueError("it is compressed")
            return description, {name: np.asarray(array) for name, array in archive.items()}
    except (ValueError, MemoryError, EOFError, zipfile.BadZipFile) as error:
        raise _Refusal(f"{MODEL_ARRAYS} is not as a run writes it ({error}); {again}") from None


def _check_detector(saved: SavedModel, choice: Choice) -> None:
    (detector, options), theirs = recipe(choice), saved.description
    if detector != theirs.detector:
        wanted = theirs.detector.replace(_PLUGIN, f"{saved.folder / MODEL_SOURCE}:")
        warning = ", if you trust its author, since it runs their code" if wanted != theirs.detector else ""
        raise _Refusal(f"it is no model of {choice.use}; write `use: {wanted}`{warning}")
    if not choice.entry:
        file, source = Path(choice.use.rpartition(":")[0]), saved.folder / MODEL_SOURCE
        if not source.is_file() or source.read_bytes() != file.read_bytes():
            raise _Refusal(f"{file} is not the file that it was fitted with; use its {MODEL_SOURCE}, or fit it again")
    # An option that a built-in detector has gained since is not held against the model.
    for name in theirs.options if choice.entry else options | theirs.options:
        if options.get(name) != theirs.options.get(name):
            then, now = (json.dumps(given.get(name)) for given in (theirs.options, options))
            problem = f"it was trained with `{name}: {then}`, and here that is {now} (a file counts by its SHA-256)"
            raise _Refusal(f"{problem}; give it the same option in `detectors.run`")


def _check_site(saved: SavedModel, choice: Choice, site: Site) -> None:
    theirs = saved.description
    if theirs.features != list(FEATURES):
        raise _Refusal(f"it reads other features than this release measures; run it with {theirs.written_by}")
    if theirs.window_s != site.window:
        problem = f"it was trained on windows of {theirs.window_s:g}s, not {site.window:g}s"
        raise _Refusal(f"{problem}; set `detectors.window: {theirs.window_s:g}s`")
    entry, known = choice.entry, {name for group in theirs.peer_groups for name in group}
    strangers = [name for group in _peer_groups(site, choice.label) for name in group if name not in known]
    own_policies = theirs.options.get("policy", "shared") != "shared"
    by_name = entry and (own_policies or (entry.knows_hosts and not entry.federated))
    if by_name and strangers:
        raise _Refusal(f"it knows its hosts by name, and never met {strangers[0]}; train it on this scenario")


def _check_threshold(saved: SavedModel, name: str, site: Site) -> None:
    theirs, budget = saved.description, site.scenario.detectors.false_alerts
    advice = f"add `detectors.thresholds: {{{name}: calibrate}}`, or give a number there"
    if theirs.calibrated_by == "fixed":
        return
    if not saved.same_peers:
        raise _Refusal(f"its threshold is for other hosts or peer groups than this scenario has; {advice}")
    if theirs.calibrated_by != "given" and not np.isclose(theirs.false_alerts_per_s, budget, rtol=1e-9, atol=0):
        then, now = theirs.false_alerts_per_s * 3600, budget * 3600
        raise _Refusal(f"its threshold is for {then:g} false alerts an hour, not {now:g}; {advice}")
