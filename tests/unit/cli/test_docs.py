import re

import pytest
import typer.main
import yaml
from support import ROOT

from kiln.cli import app
from kiln.stack import document
from kiln.stack.document import validate
from kiln.stack.layering import chosen
from kiln.stack.model import Ci
from kiln.stack.model import Tests as Section

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]


@pytest.mark.parametrize(
    ("page", "key", "model"), [("ci", "ci", Ci), ("testing", "tests", Section)]
)
def test_a_pages_examples_are_valid(tmp_path, page, key, model):
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text())
    examples = [block for block in blocks if key in yaml.safe_load(block)]
    assert examples
    for example in examples:
        (tmp_path / "kiln.yaml").write_text(example)
        node = chosen(document.read(tmp_path / "kiln.yaml"), ["rocm", "linux/arm64"], None)
        assert validate(model, node.find(key)).model_fields_set


def test_every_page_that_kiln_names_exists():
    files = [*ROOT.glob("ci/**/*.py"), *ROOT.glob("ci/**/*.yaml"), *ROOT.glob("docker/*.py")]
    named = {page for file in files for page in re.findall(r"docs/[a-z-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text())
    assert {ROOT / page for page in linked} == set(ROOT.glob("docs/*.md"))


# The changelog also names options that are gone.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name
)
def test_every_option_in_an_example_exists(page):
    root = typer.main.get_command(app)
    code = "\n".join(re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text()))
    for line in re.findall(r"(?m)(?:^`?|&& |\$ )kiln ([a-z][^`#&\n]*)", code):
        command, words = root, line.partition(" -- ")[0].split()
        while words and words[0] in getattr(command, "commands", {}):
            command = command.commands[words.pop(0)]
        assert command is not root, line
        known = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        used = {word for word in words if word.startswith("--")}
        assert used <= known, line
