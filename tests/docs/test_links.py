from urllib.parse import urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, links


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    def resolves(link):
        target = ((ROOT / page).parent / link.path).resolve() if link.path else ROOT / page
        return target.exists() and (not link.fragment or link.fragment in anchors(target))

    relative = [link for link in map(urlsplit, links(page)) if not link.scheme]
    assert [link.geturl() for link in relative if not resolves(link)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}
