"""Prints each dependency that a user can get, pinned to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = [wanted for name, wanted in project["optional-dependencies"].items() if name not in ("test", "dev")]
for wanted in (project["dependencies"], *extras):
    for requirement in wanted:
        if not requirement.startswith("subflows"):
            name, floor = re.match(r"([^<>=]+)>=([\d.]+)", requirement).groups()
            print(f"{name}=={floor}")
