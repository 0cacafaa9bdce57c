"""Races everyday jobs against a peer on this machine's CPU, and prints the ratios.

    python -m benchmarks.jobs --peers peer-env/bin/python

That environment has vLLM, torchvision and sentence-transformers. Without it, only the races of
jaxllm against itself run. Engines take turns, and each round has other inputs.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
from typing import Any, NamedTuple

from benchmarks import race
from benchmarks.jobs import pictures
from benchmarks.jobs.texts import CORPORA
from benchmarks.races import Racer

_SMALL_CACHE_TOKENS = 4096
_PLAIN = "jaxllm without drafts"


class Race(NamedTuple):
    job: str
    peer: str  # An engine. Against jaxllm itself, `peer_job` is what that runs.
    setup: str = "default"
    peer_job: str | None = None


_GENERATING = "choices", "extract", "label", "perplexity", "chat", "rollouts", "penalties", "beams"
_HOST = "host-logprobs", "host-logprobs-read", "host-penalties"
_EMBEDDERS = {
    "embed-mpnet": "sentence-transformers/all-mpnet-base-v2",
    "embed-granite": "ibm-granite/granite-embedding-small-english-r2",
    "embed-modernbert": "answerdotai/ModernBERT-base",
}
RACES = {
    **{job: Race(job, "vllm") for job in _GENERATING},
    "likelihood": Race("likelihood", "jaxllm", peer_job="token-ids"),
    **{f"drafts-{job}": Race(job, _PLAIN) for job in ("prose", "chat", "rollouts", "extract")},
    "documents": Race("documents", "vllm", "small cache"),
    **{job: Race(job, "sentence_transformers", job) for job in ("embed", "score")},
    **{name: Race("embed", "sentence_transformers", name) for name in _EMBEDDERS},
    **{
        f"{job}-{peer}": Race(job, peer, "pictures")
        for job in pictures.JOBS
        for peer in ("vllm", "transformers")
    },
    **{job: Race(job, "jaxllm", "tiny", "host") for job in _HOST},
    "drafts-host": Race("host", _PLAIN, "tiny"),
}
_MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "score": "cross-encoder/ms-marco-MiniLM-L6-v2",
    **_EMBEDDERS,
    "pictures": pictures.MODEL,
    "tiny": "tiny",
}


def command(engine: str, setup: str, args: argparse.Namespace) -> list[str]:
    options: dict[str, Any] = {}
    if engine == _PLAIN:
        engine, options = "jaxllm", {"spec_method": "none"}
    if setup == "small cache":  # vLLM's pages have 128 tokens on a CPU.
        options["num_gpu_blocks_override"] = _SMALL_CACHE_TOKENS // (
            128 if engine == "vllm" else 16
        )
    python = sys.executable if engine == "jaxllm" else args.peers
    arguments = engine, _MODELS.get(setup, args.model), args.dtype, json.dumps(options)
    return [python, "-m", "benchmarks.jobs.worker", *arguments]


def ratios(own: Racer, peer: Racer, its: Race, args: argparse.Namespace) -> list[float]:
    """Returns jaxllm's rate ÷ the peer's in each round that no other machine disturbed."""
    found, turns = [], ((own, its.job), (peer, its.peer_job or its.job))
    for seed in range(3 * args.rounds + 1):  # The first pass may compile, so it does not count.
        rates = [r.attempt(json.dumps([job, args.corpus, seed, args.scale])) for r, job in turns]
        if seed and rates[0] and rates[1]:
            found.append(rates[0] / rates[1])
        if len(found) == args.rounds:
            return found
    raise SystemExit("Other machines keep taking the processor. Race again later.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=f"of {', '.join(RACES)}; all by default")
    parser.add_argument("--peers", metavar="PYTHON", help="that of the peers' environment")
    parser.add_argument("--model", default=race.MODEL)
    parser.add_argument("--dtype", default=race.DTYPE)
    parser.add_argument("--corpus", choices=CORPORA, default=CORPORA[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of prompts")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.races) - set(RACES):
        parser.error(f"no such race: {', '.join(unknown)}")
    names = [name for name in RACES if name in (args.races or RACES)]
    names = [name for name in names if args.peers or RACES[name].peer.startswith("jaxllm")]
    for setup, group in itertools.groupby(names, key=lambda name: RACES[name].setup):
        with contextlib.ExitStack() as stack:
            cache, racers = stack.enter_context(tempfile.TemporaryDirectory()), dict[str, Racer]()
            for name in group:
                its = RACES[name]
                for engine in {"jaxllm", its.peer} - racers.keys():
                    racers[engine] = Racer(command(engine, setup, args), cache)
                    stack.callback(racers[engine].close)
                found = ratios(racers["jaxllm"], racers[its.peer], its, args)
                print(
                    f"{name}: {statistics.median(found):.2f} ({min(found):.2f}-{max(found):.2f}) "
                    f"x {its.peer_job or its.peer}, whose last pass took "
                    f"{racers[its.peer].report['pass_s']:.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
