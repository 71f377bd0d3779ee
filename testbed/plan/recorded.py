"""What a generated stream takes from files: the sessions that it resamples, and the profile of its rate."""

from datetime import UTC, datetime

import numpy as np

from notation import SettingError, spoken
from testbed.plan.replay.cut import Cut, read_recording
from testbed.plan.seeds import Purpose
from traffic.flows import BENIGN, TCP, UDP
from traffic.kinds import Kind
from traffic.profiles import RateProfile
from traffic.sessions import Sessions
from traffic.settings import Profile, Stream

FEWEST_SESSIONS = 30
_PURPOSES = Purpose.RUN, Purpose.TRAIN, Purpose.VALIDATE


def load_sessions(key: str, stream: Stream) -> tuple[dict[Purpose, Sessions], Kind]:
    """A third of them for each purpose, and a kind that has their commonest protocol and port."""
    cut = Cut(recording := read_recording(key, stream))
    cut.script = None  # a capture's flows are drawn by their totals, as a log's are
    cut.keep(cut.flows["attack"] <= BENIGN, "attacks")
    cut.make_sendable(key)
    cut.flows["attack"] = BENIGN
    if not len(cut.flows) or len((sessions := Sessions.of(cut.flows)).sizes) < FEWEST_SESSIONS:
        problem = f"without its attacks, it has under {FEWEST_SESSIONS} client sessions to draw from"
        raise SettingError(f"{key}.file", f"{problem}; give a longer recording, or use `kind: replay`")
    services, counts = np.unique(cut.flows["proto"].astype(int) << 16 | cut.flows["dport"], return_counts=True)
    proto, port = divmod(int(services[counts.argmax()]), 1 << 16)
    usual = {"proto": {TCP: "tcp", UDP: "udp"}.get(proto, "icmp"), "port": port or None}
    parts = sessions.split(len(_PURPOSES))
    for part in parts:
        part.format = recording.format
    return dict(zip(_PURPOSES, parts, strict=True)), Kind().model_copy(update=usual)


def load_profile(key: str, profile: Profile, duration: float) -> RateProfile:
    from traffic.readers.profiles import read_profile  # which needs Polars

    if not profile.file:
        raise SettingError(key, f"no table is given; add --set {key}.file=FILE")
    times, counts = read_profile(profile.file)
    begin = profile.begin.replace(tzinfo=profile.begin.tzinfo or UTC).timestamp() if profile.begin else times[0]
    loaded = RateProfile(times - begin, counts)
    if loaded.times[0] > 0 or loaded.times[-1] < duration:
        first, last = (
            f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}" for time in loaded.times[[0, -1]] + begin
        )
        problem = f"the table runs from {first} to {last} UTC, and does not cover the run's {spoken(duration)}"
        raise SettingError(f"{key}.begin", f"{problem}; change `begin`, or shorten the run")
    if not loaded.of_run(duration).factors.any():
        raise SettingError(f"{key}.begin", "every count during the run is 0; choose another time")
    return loaded
