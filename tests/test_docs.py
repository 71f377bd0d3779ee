import re
from pathlib import Path

import pytest

from testbed.reference import reference
from testbed.scenario import open_scenario
from testbed.site import open_site

ROOT = Path(__file__).parent.parent


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_reference_matches_the_settings():
    assert (ROOT / "docs/reference.md").read_text() == reference() + "\n"


def test_the_example_scenario_is_valid(tmp_path):
    (tmp_path / "shop.yaml").write_text(example("scenarios.md", "yaml"))
    assert list(open_site(open_scenario(tmp_path / "shop.yaml")).placement) == ["ppo_dgi", "cusum", "small_ppo"]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
