import logging

import pytest

from tests.card.support import card_checkpoint


@pytest.fixture(autouse=True)
def _no_kernel_gives_way(caplog):
    """A kernel that fails its check is replaced with a warning, which would hide its fault here."""
    yield
    records = caplog.get_records("setup") + caplog.get_records("call")
    warnings = [each.getMessage() for each in records if each.levelno >= logging.WARNING]
    assert not [text for text in warnings if "their check" in text or "in a step" in text]


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Maps a family's name to its folder and transformers' model."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name] = str(folder), card_checkpoint(name, folder)
        return made[name]

    return get
