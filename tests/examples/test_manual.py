"""The manual as a whole: its length, its links and its site."""

import pkgutil
import re

from hidet_core.plugin import settings
from hidet_core.plugin.registry import OPTIONS
from tests.support.processes import ROOT, Sandbox

GENERATED = {"onnx-coverage.md", "torch-coverage.md"}
PAGES = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/**/*.md")) if page.name not in GENERATED)]


def words_of(page):
    """All but code blocks, the targets of links, and markup that stands alone, such as a table's bars."""
    text = re.sub(r"^```.*?^```|(?<=\])\([^)]*\)", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return sum(bool(re.search(r"\w", word)) for word in text.split())


def test_the_prose_is_under_22_000_words():
    counts = {str(page.relative_to(ROOT)): words_of(page) for page in PAGES}
    assert sum(counts.values()) < 22_000, counts


def test_every_link_between_pages_leads_somewhere():
    others = [*ROOT.glob("benchmarks/*.md"), *ROOT.glob("hidet_core/**/*.md")]
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *others]:
        text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_the_configuration_page_has_every_option_with_its_variable():
    own = [option for option in vars(settings).values() if isinstance(option, settings.Option)]
    rows = re.findall(r"^\| `([\w.]+)` \| (?:`(\w+))?", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert dict(rows) == {option.name: option.env or "" for option in [*own, *OPTIONS.records()]}


def test_every_qualified_name_in_the_prose_exists():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for name in set(re.findall(r"`(hidet\w*(?:\.\w+)+)[`(]", prose)) - {"hidet.toml"}:
            pkgutil.resolve_name(name)


def test_the_site_builds_with_its_generated_pages(tmp_path):
    Sandbox(tmp_path).run("-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", tmp_path / "html")
    assert "Every index of a shape" in (tmp_path / "html/reference/hidet_lang.html").read_text()
    assert "--picture" in (tmp_path / "html/reference/options.html").read_text()
