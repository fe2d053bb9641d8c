"""Install HERDS as a user would, and run the README's program away from the checkout.

    python tests/check_wheel.py [--git]

It installs a wheel of the working tree, or with `--git` the last commit by its URL, into a new
environment of the Python that runs it. That Python needs nothing but its standard library.
"""

import argparse
import re
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def check(scratch, *, from_git):
    def run(command, *arguments):
        path = scratch / "venv/bin" / command
        return subprocess.check_output([path, *arguments], cwd=scratch, text=True).strip()

    def pip(*arguments):
        run("pip", "--quiet", "--disable-pip-version-check", *arguments)

    venv.create(scratch / "venv", with_pip=True, symlinks=True)
    if from_git:
        source = f"git+{ROOT.as_uri()}"
    else:
        pip("wheel", "--no-deps", ROOT)
        (source,) = scratch.glob("*.whl")
    pip("install", "--no-compile", source)

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    program = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    promised = re.search(r"print\(.*# (.*)", program)[1]
    (scratch / "program.py").write_text(program, encoding="utf-8")
    if (printed := run("python", "-I", "program.py")) != promised:
        raise SystemExit(f"The README's program printed {printed!r}, not {promised!r}.")
    for command in ("herds-node", "herdsctl"):
        run(command, "--help")
    print(f"{run('python', '-V')}, from {source}: {printed}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--git", action="store_true")
    from_git = parser.parse_args().git
    with tempfile.TemporaryDirectory(prefix="herds-wheel-") as scratch:
        check(Path(scratch), from_git=from_git)
