"""Implements the flags and the summary of `jaxllm batch`."""

import argparse
import re
import sys
from pathlib import Path

from jaxllm import EngineArgs
from jaxllm.batch.prompting import Prompting
from jaxllm.cli import options
from jaxllm.selection_params import warn_if_glued

SUMMARY = "run a file of requests or a table; run it again to resume"
OPERANDS = "MODEL IN OUT"
DETAILS = r"""Each line of IN is a request, and may set any field of SamplingParams:

  {"id": "a", "prompt": "The capital of France is", "max_tokens": 8}
  {"id": "b", "messages": [{"role": "user", "content": "Name a river."}]}

Lines of OpenAI's batch format work too. The sampling flags are defaults for the lines.

A file named .csv, .tsv or .parquet is a table, whose columns fill a template and are all kept:

  jaxllm batch MODEL in.csv out.csv --template "Review: {text}\nSentiment: " --labels good bad
"""
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", metavar="IN", type=Path, help="JSON lines, a JSON array, .csv, .tsv or .parquet"
    )
    parser.add_argument(
        "output", metavar="OUT", type=Path, help="gets JSON lines, or is .csv, .tsv or .parquet"
    )
    parser.add_argument(
        "--retry-failed", action="store_true", help="run failed lines again, mended or not"
    )
    parser.add_argument(
        "--accept-shorter-context", action="store_true", help="resume where less context fits"
    )
    options.add_roles(parser)
    group = parser.add_argument_group("tables and labels")
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--template",
        metavar="TEXT",
        type=_unescaped,
        help=r"makes each row's prompt: {name} is a column, and \n a new line",
    )
    either.add_argument("--template-file", metavar="FILE", type=Path, help="holds the template")
    group.add_argument(
        "--labels", nargs="+", metavar="LABEL", help="give these texts' probabilities, not a reply"
    )
    group.add_argument(
        "--labels-column", metavar="NAME", help="holds each row's labels, as a|b or a JSON list"
    )
    group.add_argument("--encoding", help="of a CSV or TSV input (default: utf-8)")
    group.add_argument(
        "--delimiter", type=_unescaped, help="of a CSV or TSV input (default: its header's)"
    )
    options.add_sampling(parser)
    EngineArgs.add_cli_args(parser)
    options.add_request_names(parser)


def _unescaped(text: str) -> str:
    """Replaces the escapes that a shell leaves as they were typed."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)


def _prompting(args: argparse.Namespace) -> Prompting:
    template, labels, chat = args.template, args.labels, options.is_chat(args)
    if path := args.template_file:
        try:  # An editor ends the file with a new line, which is no part of the prompt.
            template = path.read_text("utf-8-sig").removesuffix("\n")
        except UnicodeDecodeError:
            raise ValueError(f"--template-file {path} is not UTF-8. Save it as UTF-8.") from None
    if (labels or args.labels_column) and (args.schema or args.n):
        raise ValueError("Labels are scored and not sampled, so leave out --schema and --n.")
    if labels and not (len(set(labels)) == len(labels) > 1 and all(labels)):
        raise ValueError(f"--labels takes two or more different texts, as in yes no, got {labels}.")
    if not chat:
        warn_if_glued(template, labels)
    return Prompting(template, chat, args.system_prompt, labels, args.labels_column)


def run(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.batch.inputs import Source
    from jaxllm.batch.job import run_batch  # Late, as it imports JAX.

    settings.disable_log_stats = True
    results = run_batch(
        settings,
        Source(args.input, _prompting(args), args.encoding, args.delimiter),
        args.output,
        options.sampling(args),
        use_tqdm=not args.quiet,
        retry_failed=args.retry_failed,
        lora_modules=args.lora_modules,
        accept_shorter_context=args.accept_shorter_context,
    )
    advice = ". Once they are mended, --retry-failed runs them again" if results.errors else ""
    if closed := len(results.force_closed):
        advice += f". {closed} ran out of tokens and were closed by force: raise --max-tokens"
    if advice or not args.quiet:
        summary = f"{args.output}: {results.count} results, {results.errors} errors{advice}"
        print(summary, file=sys.stderr)
