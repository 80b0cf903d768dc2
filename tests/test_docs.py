"""The manual must agree with the product."""

import re
import shlex

import pytest
from runs import TESTS

import rtd_jax
from rtd_jax.cli.arguments import parser
from rtd_jax.recipes import flatten

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_every_setting_is_documented_and_no_other():
    table = (ROOT / "docs/configuration.md").read_text(encoding="utf-8").split("## Settings")[1]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert set(re.findall("`(.*?)`", first_cells)) == set(
        dict(flatten(rtd_jax.get_config("small")))
    )


def test_every_command_in_the_manual_parses():
    script = "\n".join(block for page in PAGES for block in blocks(page, "(?:ba)?sh")).replace(
        "\\\n", " "
    )
    commands = re.findall(r"^rtd (.*?)(?: [>|] .*)?$", script, re.MULTILINE)
    assert len(commands) > 20
    for command in commands:
        parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_loop_of_ones_own_runs():
    [example], names = blocks(ROOT / "docs/method.md", "python"), {}
    exec(example, names)
    assert float(names["value"]) == pytest.approx(6.91 + 50 * 0.693, abs=0.5)  # log 1000, log 2
    assert names["gradients"]["params"]["embeddings"]["tokens"].any()
