"""Fails if a link in the Markdown files leads nowhere, in the repository or in rustdoc."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
GUIDE = ROOT / "src/guide"
DEFINITION = re.compile(r"^\[([^\]]+)\]: (\S+)$", re.MULTILINE)


def prose(file: Path) -> str:
    return re.sub(r"^```.*?^```", "", file.read_text(), flags=re.DOTALL | re.MULTILINE)


def exists(file: Path, anchor: str) -> bool:
    if not file.exists() or not anchor:
        return file.exists()
    headings = re.findall(r"^#+ (.*)$", prose(file), re.MULTILINE)
    return any(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") == anchor for text in headings)


def page_problems(file: Path, is_guide: bool) -> Iterator[str]:
    text = re.sub(r"`[^`]*`", "", prose(file))
    defined = dict(DEFINITION.findall(text))
    inline = re.findall(r"\]\((?!https?:)([^)]+)\)", text)
    for target in [*inline, *defined.values()]:
        path, _, anchor = target.partition("#")
        if not exists(file.parent / path if path else file, anchor):
            yield f"{target} does not exist"
    in_rustdoc = dict(DEFINITION.findall((GUIDE / "links.md").read_text()))
    for label in re.findall(r"\]\[([^\]]+)\]", text):
        if label not in defined or (is_guide and label not in in_rustdoc):
            yield f"[{label}] must be defined in the page and in src/guide/links.md"
    for target in inline:
        if is_guide and not target.startswith("#"):
            yield f"{target} would not work in rustdoc, so write it as a reference"


def source_problems(file: Path) -> Iterator[str]:
    """rustdoc checks a link's path, but not its anchor."""
    for page, anchor in re.findall(r"guide::(\w+)#([\w-]+)", file.read_text()):
        if not exists(ROOT / f"docs/{page}.md", anchor):
            yield f"docs/{page}.md has no heading #{anchor}"


def main() -> int:
    guides = re.findall(r'^    (\w+): "', (GUIDE / "mod.rs").read_text(), re.MULTILINE)
    problems: list[tuple[Path, str]] = []
    for file in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "integration/README.md"]:
        problems += [(file, problem) for problem in page_problems(file, file.stem in guides)]
    for file in [*ROOT.glob("src/**/*.rs"), *GUIDE.glob("*.md")]:
        problems += [(file, problem) for problem in source_problems(file)]
    for file, problem in problems:
        print(f"{file.relative_to(ROOT)}: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
