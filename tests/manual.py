"""The pages of the manual, and the examples in them."""

import re
import shlex

from runs import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def section(page, heading):
    """The text below a heading, up to the next heading of the same level or a higher one."""
    level = heading.index(" ")
    _, text = page.read_text(encoding="utf-8").split(f"\n{heading}\n")
    return re.split(rf"\n#{{2,{level}}} ", text)[0]


def commands(script):
    """The arguments of each `rtd` command in a shell script."""
    lines = re.findall(r"^rtd (.*?)(?: [>|] .*)?$", script.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]
