"""Cuts seeded passages from Python's own documentation, which every environment has."""

import functools
import importlib
import inspect
import random
import re
from pydoc_data.topics import topics

CORPORA = "reference", "library"
_MODULES = (
    *("argparse", "asyncio", "collections", "configparser", "decimal", "difflib", "doctest"),
    *("fractions", "http.client", "imaplib", "inspect", "ipaddress", "logging", "mailbox"),
    *("optparse", "pathlib", "pickletools", "smtplib", "statistics", "subprocess", "tarfile"),
    *("threading", "typing", "unittest", "unittest.mock", "zipfile"),
)


@functools.cache
def _sentences(corpus: str) -> list[str]:
    """Lists the plain sentences of the language reference, or of the library's docstrings."""
    texts = list(topics.values())
    if corpus == "library":
        modules = map(importlib.import_module, _MODULES)
        members = [member for module in modules for _, member in inspect.getmembers(module)]
        members += [m for each in members if inspect.isclass(each) for m in vars(each).values()]
        texts = [inspect.getdoc(member) or "" for member in members if callable(member)]
    found = (re.split(r"(?<=\.) (?=[A-Z])", " ".join(text.split())) for text in texts)
    plain = re.compile(r"[A-Z][\w ,;'\"()-]{40,240}\.")
    return [*dict.fromkeys(each for some in found for each in some if plain.fullmatch(each))]


class Texts(random.Random):
    """Draws texts. Two engines with the same seed get the same ones."""

    def __init__(self, corpus: str, seed: int) -> None:
        super().__init__(seed)
        self._all = _sentences(corpus)

    def sentences(self, count: int) -> list[str]:
        """Returns distinct texts of one sentence, or of two where there are too few."""
        if count <= len(self._all):
            return self.sample(self._all, count)
        return [" ".join(self.sample(self._all, 2)) for _ in range(count)]

    def passage(self, words: int) -> str:
        """Returns so many words, of sentences in a random order."""
        return " ".join(" ".join(self.sentences(words // 6 + 1)).split()[:words])
