"""Fails if files under src/ import each other in a cycle, or import from a layer above their own.

A file depends on the file that defines each item that it names with `crate::`, `super::` or `self::`.
A re-export counts as the file that it comes from. Tests are left out.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

type Module = tuple[str, ...]

SOURCE = Path(__file__).parent.parent / "src"
# From the top down. A module that is not listed is below them all.
LAYERS = ["http", "api", "fleet", "scope", "engine", "store"]
TESTS = {"tests", "shuttle_tests", "against_redis", "simulation", "properties"}


def module_of(file: Path) -> Module:
    parts = file.relative_to(SOURCE).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib") else parts


def code_of(file: Path) -> str:
    text = re.sub(r"//.*|\(in crate[\w:]*\)", "", file.read_text())
    return text.split("#[cfg(test)]\nmod tests {")[0]


def expand(tree: str) -> Iterator[list[str]]:
    """Yields each path of a `use` tree."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = (group[1] + item.strip() for item in group[2].split(",") if item.strip())
        tree = tree.replace(group[0], ",".join(items))
    for path in tree.split(","):
        yield [word for word in path.split(" as ")[0].strip().split("::")]


def absolute(module: Module, path: list[str]) -> Module | None:
    if path[0] not in ("crate", "super", "self"):
        return None
    result = list(module)
    for word in path:
        if word == "crate":
            result = []
        elif word == "super":
            result.pop()
        elif word != "self":
            result.append(word)
    return tuple(result)


def depth(module: Module) -> int:
    return LAYERS.index(module[0]) if module and module[0] in LAYERS else len(LAYERS)


def main() -> int:
    files = [file for file in SOURCE.rglob("*.rs") if TESTS.isdisjoint(module_of(file))]
    code = {module_of(file): code_of(file) for file in files}
    exports: dict[Module, Module] = {}
    named: dict[Module, set[Module]] = {module: set() for module in code}
    for module, text in code.items():
        for visibility, tree in re.findall(r"^\s*(pub[^ ]* )?use ([^;]+);", text, re.M):
            for path in expand(tree):
                if item := absolute(module, path):
                    named[module].add(item)
                    if visibility:
                        exports[(*module, path[-1])] = item
        body = re.sub(r"^\s*(pub[^ ]* )?use [^;]+;", "", text, flags=re.M)
        for inline in re.findall(r"\b(?:crate|super)(?:::\w+)+", body):
            named[module].add(absolute(module, inline.split("::")) or ())

    def home(item: Module) -> Module:
        while item not in code:
            item = exports.get(item, item[:-1])
        return item

    graph = {module: {home(item) for item in items} - {module} for module, items in named.items()}
    for module, imports in graph.items():
        for imported in imports:
            if module and depth(imported) < depth(module):
                print("::".join(module), "imports from above:", "::".join(imported), file=sys.stderr)
                return 1
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        print("import cycle:", " <- ".join("::".join(module) for module in error.args[1]), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
