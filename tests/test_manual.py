"""The manual's examples and the notebooks run as they are written, and its links lead somewhere."""

import ast
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import SMOL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")]
PAGES += sorted(ROOT.glob("docs/*.md"))
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

# What a page's examples take for granted.
_ENGINE = f"from jaxllm import LLM\nllm = LLM({SMOL!r}, enable_lora=True)\n"
GIVEN = {
    "lora.md": _ENGINE
    + "from benchmarks.lora import random_adapter\n"
    + "for n, name in (1, 'sql'), (2, 'poems'):\n"
    + "    llm.export_lora(random_adapter(llm, n), f'adapters/{name}')\n",
    "scaling.md": "import ray\n"
    + "ray.init('local', num_cpus=4, include_dashboard=False, _node_ip_address='127.0.0.1')\n",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("jaxllm ")]


@pytest.mark.release
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "0"}
    env["no_proxy"] = ",".join(filter(None, [env.get("no_proxy"), "127.0.0.1"]))
    env |= {"JAX_NUM_CPU_DEVICES": "3"} if page.name == "scaling.md" else {}
    script = "\n".join([GIVEN.get(page.name, ""), *blocks(page, "python")])
    (tmp_path / "in.jsonl").write_text("".join(blocks(page, "jsonl")))
    (tmp_path / "reviews.csv").write_text("".join(blocks(page, "csv")))
    for command in ["-c", script], *(["-m", *words] for words in commands(page)):
        subprocess.run([sys.executable, *command], cwd=tmp_path, env=env, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_site_lists_every_page():
    listed = re.findall(r"(\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.M)
    assert {ROOT / name for name in listed} == set(PAGES)


def test_the_common_errors_quote_the_source():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("jaxllm/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    source = "\n".join(str(node.value) for node in nodes)
    tables = (ROOT / "docs/errors.md").read_text().partition("\n## ")[2]
    parts = "…".join(re.findall(r"^\| `(.*?)` \|", tables, re.M)).split("…")
    assert len(parts) > 30 and not [part for part in parts if part.strip() not in source]


def test_the_notebooks_have_one_install_cell_and_no_stored_output():
    cells = [
        [c for c in json.loads(path.read_text())["cells"] if c["cell_type"] == "code"]
        for path in NOTEBOOKS
    ]
    assert len(cells) == 7 and len({"".join(its[0]["source"]) for its in cells}) == 1
    assert not any(cell["outputs"] for its in cells for cell in its)


@pytest.mark.release
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebooks_run(path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(path.parent), timeout=1200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    plots = sum("plt.show()" in cell.source for cell in notebook.cells)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == plots
    printed = "".join(output.get("text", "") for output in outputs)
    if path.stem == "adapters_and_training":
        first, last = re.search(r"reward went from (\S+) to (\S+)\.", printed).groups()
        assert float(last) > float(first) + 0.2


def test_the_table_of_settings_is_that_of_the_fields():
    page = (ROOT / "docs/api.md").read_text()
    assert runpy.run_path(ROOT / "docs/settings.py")["with_settings"](page) == page
