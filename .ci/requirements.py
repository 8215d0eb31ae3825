"""Print requirements from pyproject.toml, one per line, for `pip install -r`."""

import argparse
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

PYPROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
REQUIREMENTS_BY_NAME = {
    "build": PYPROJECT["build-system"]["requires"],
    "runtime": PYPROJECT["project"]["dependencies"],
    **PYPROJECT["project"]["optional-dependencies"],
}


def list_requirements(names: list[str]) -> Iterator[str]:
    for name in names:
        for requirement in REQUIREMENTS_BY_NAME[name]:
            if extras := re.fullmatch(r"fastopt\[(.*)\]", requirement):
                yield from list_requirements(extras[1].split(","))
            else:
                yield requirement


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=REQUIREMENTS_BY_NAME)
    parser.add_argument("--minimum", action="store_true", help="pin each declared minimum")
    arguments = parser.parse_args()
    for requirement in sorted(set(list_requirements(arguments.names))):
        print(requirement.replace(">=", "==") if arguments.minimum else requirement)
