"""Print what ./pyproject.toml requires, with the extras that the arguments name."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], sep="\n")
for name in sys.argv[1:]:
    if name not in extras:
        sys.exit(f"there is no extra {name!r}; the extras are {', '.join(extras)}")
    print(*extras[name], sep="\n")
