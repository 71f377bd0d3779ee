"""One direction of a link, as commands for `tc -batch`."""

from collections.abc import Mapping

import numpy as np

_SMALLEST, _LARGEST = 42, 1514  # frames, in bytes
_DRAWS = 1 << 30
MOST_JITTER_S = 2.147  # the kernel silently cuts a larger jitter down to 2**31 - 1 nanoseconds


def can_shape(links: np.ndarray, slowdown: float) -> bool:
    """Whether netem would give those links the jitter that they ask for. If not, the relay has to."""
    return bool((links["jitter"] * slowdown <= MOST_JITTER_S).all())


def commands(device: str, link: Mapping[str, float]) -> str:
    """Lose, then bound the queue, then delay: the order of `links.cross`.

    Netem's own bound counts packets, so a flood of small ones would meet a far shorter queue than the scenario's.
    A policer ahead of it, whose bucket holds the queue's bytes, drops what that queue would. Loss comes ahead of
    both, or lost frames would use up the rate.
    """
    delay, jitter, loss, rate, queue = (link[name] for name in ("delay", "jitter", "loss", "rate", "queue"))
    limit = min(int((delay + jitter + queue) * rate / 8 / _SMALLEST) + 64, 1 << 20)
    lines = [
        f"qdisc replace dev {device} root netem limit {limit} delay {delay * 1e6:.0f}us {jitter * 1e6:.0f}us "
        f"rate {rate:.0f}bit",
        f"qdisc replace dev {device} clsact",
        f"filter del dev {device} egress",
    ]
    if loss:
        lost = f"meta(random mask {_DRAWS - 1} lt {round(loss * _DRAWS)})"
        lines.append(f'filter add dev {device} egress pref 1 basic match "{lost}" action drop')
    if (bucket := max(queue * rate / 8, _LARGEST)) < 1 << 30:  # an unlimited link needs none
        police = f"police rate {rate:.0f}bit burst {bucket:.0f} mtu 65536 conform-exceed drop/ok"
        lines.append(f"filter add dev {device} egress pref 2 basic action {police}")
    return "\n".join(lines) + "\n"


# Succeeds where the kernel has all that links need, and leaves nothing behind.
TRIAL = (
    commands("lo", {"delay": 0.001, "jitter": 0, "loss": 0.5, "rate": 1e6, "queue": 0.1})
    + "qdisc del dev lo root\nqdisc del dev lo clsact\n"
)
