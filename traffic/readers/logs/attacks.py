"""The labels in a log's own cells."""

from traffic import flows as f
from traffic.readers.logs.cells import tidy
from traffic.readers.logs.formats import Format, keyword


class Attacks:
    """Numbers attacks from 1 as it meets their labels."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, str]] = {}  # by name in lower case: number, first spelling
        self.written: dict[str, set[str]] = {"label": set(), "category": set()}

    @property
    def names(self) -> list[str]:
        return [name for _, name in self._known.values()]

    def number(self, found: Format, label: str, category: str = "") -> int:
        if not tidy(label) and keyword(label) in found.benign:  # such as "none", which elsewhere is no value
            return f.BENIGN
        label, category = tidy(label), tidy(category)
        self.written["label"].add(label)
        self.written["category"].add(category)
        label, category = found.relabel(label, category)
        word = keyword(label or category)
        if word in found.benign:
            return f.BENIGN
        if not word or word in found.unlabelled:
            return f.UNLABELLED
        name = category or ("attack" if word in ("1", "true") else label)
        return self._known.setdefault(name.lower(), (len(self._known) + 1, name))[0]
