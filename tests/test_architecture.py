"""Rules for the source that import-linter cannot express."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from opl.daemon.app.role_registry import ROLE_SPECS

ROOT = Path(__file__).parents[1]
SOURCE_PACKAGES = ("protocol", "hwprobe", "trainers", "daemon", "lab", "cli")
# Settings tables, the client and its types are released interfaces that have a part for each role.
CORE_PATTERNS = (
    "daemon/api/*.py",
    "daemon/app/*.py",
    "daemon/dashboard/*.py",
    "daemon/learning/*.py",
    "daemon/main.py",
    "daemon/monitors/*.py",
    "daemon/network/**/*.py",
    "daemon/report/*.py",
    "daemon/role.py",
    "daemon/runtime/*.py",
    "daemon/storage/*.py",
    "daemon/worker/*.py",
    "trainers/strategies/*.py",
)


def test_no_core_module_names_a_role():
    role_names = {spec.name.split()[0] for spec in ROLE_SPECS}
    paths = [path for pattern in CORE_PATTERNS for path in ROOT.glob(pattern)]
    assert paths
    mentions = {
        (str(path.relative_to(ROOT)), word)
        for path in paths
        if path.name != "role_registry.py"
        for word in map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.read_text()))
        if word.removesuffix("s") in role_names
    }
    assert mentions == set()


def test_class_names_are_unique():
    paths_by_name = defaultdict(list)
    for package in SOURCE_PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ClassDef):
                    paths_by_name[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


def test_every_path_on_the_architecture_page_exists():
    page = (ROOT / "docs/development/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]*)`", page)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
