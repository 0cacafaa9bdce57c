"""The command that counts a step's costs on simulated cards."""

import pytest

from benchmarks.card_costs import __main__ as command
from tests.support import needs_cuda_plugin, needs_mosaic


@pytest.mark.parametrize(("count", "status"), [(8, 0), (9, 1), (float("nan"), 1)])
def test_one_card_past_a_limit_fails_the_command(count, status, monkeypatch, capsys):
    def counts(_, card):
        return [("Launches", count if card == "l4" else 7, 8)]

    monkeypatch.setattr(command, "_counts", counts)
    assert command.main(["--only", "launches", "--cards", "t4", "l4"]) == status
    assert f"| Launches | 8 | 7 | {count} |" in capsys.readouterr().out


@pytest.mark.slow
@needs_mosaic
@needs_cuda_plugin
def test_the_kernels_are_within_their_limits(capsys):
    assert command.main(["--only", "kernels", "--cards", "a100"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 7
