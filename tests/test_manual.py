"""The manual's code runs, its links lead somewhere, and its reference matches the code."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

import herds
from herds.kernel import KernelContext
from herds.local_cluster import LocalCluster
from herds.program.context import ProgramContext
from herds_cli import node
from herds_proto import peers

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def program(page):
    """The page's `python` blocks, each on the lines that it has in the page."""
    text, code = read(page), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", [*filter(program, PAGES)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(program(page), encoding="utf-8")
    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True)
    assert finished.returncode == 0, finished.stderr.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `A`, b?\n[1](#a-b) [2](page.md#a-b) [3](#c) [4](gone.md) `f[5](x)`\n")
    assert list(broken_links(page)) == ["#c", "gone.md"]


def test_the_readme_leads_to_every_page():
    assert [
        p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name}" not in read("README.md")
    ] == []


def owners():
    """What the reference writes before a dot."""
    return {
        "herds": herds,
        "apps": herds.apps,
        "inspection": herds.inspection,
        "sparse": herds.sparse,
        "A": herds.sparse.Matrix,
        "cluster": LocalCluster,
        "ctx": ProgramContext,
    }


def test_the_reference_has_every_public_name():
    text = read("docs/api.md")
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    for owner in (*owners().values(), KernelContext):
        names = getattr(owner, "__all__", dir(owner))
        public = {name for name in names if name[0] != "_"}
        assert public - documented - {"agree", "finish", "device"} == set()  # Those are the node's.


def test_the_reference_has_the_true_signatures():
    calls = re.findall(r"^\| `(\w+)\.(\w+)\((.*?)\)`", read("docs/api.md"), re.MULTILINE)
    assert len(calls) > 60
    for owner, name, written in calls:
        parameters = inspect.signature(getattr(owners()[owner], name)).parameters.values()
        actual = inspect.Signature(
            [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "_")]
        )
        documented = ast.parse(f"lambda {written}: ...", mode="eval").body.args
        assert f"({ast.unparse(documented)})" == str(actual), f"{owner}.{name}"


def test_deployment_has_every_option():
    options = [option.opts[0] for option in node.main.params if not option.hidden]
    text = read("docs/deployment.md")
    assert [name for name in (*options, *peers._KEYS) if f"| `{name}" not in text] == []
