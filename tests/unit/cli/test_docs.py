import re

import pytest
import yaml
from support import ROOT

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
