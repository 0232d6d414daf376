"""The code in the README and the docs runs, and their links lead somewhere."""

import re

from tests.support import ROOT, Base, installed, needs, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


class TestDocs(Base):
    @needs("paddle")
    def test_every_python_block_passes(self):
        sources = [source for page in PAGES for source in blocks(page, "python")]
        sources = [each for each in sources if installed("torch") or "import torch" not in each]
        directory = self.project(**{f"test_{i}": source for i, source in enumerate(sources)})
        ran = python("-m", "pytest", cwd=directory)
        self.assertEqual(ran.returncode, 0, ran.stdout)
        self.assertGreaterEqual(int(re.search(r"(\d+) passed", ran.stdout)[1]), len(sources) - 1)
        self.assertIn("1 xfailed", ran.stdout)  # the README's bug

    @needs("paddle", "xmlrunner")
    def test_the_readme_gives_xml_with_the_timing(self):
        directory = self.project(test_scale=blocks(PAGES[0], "python")[1])
        command = next(line for line in blocks(PAGES[0], "sh")[1].splitlines() if "xml" in line)
        self.assertEqual(python(*command.split("#")[0].split()[1:], cwd=directory).returncode, 0)
        (report,) = (directory / "reports").glob("*.xml")
        self.assertIn("One pass of (scale_op) at Place(cpu) cost ", report.read_text("utf-8"))

    def test_links(self):
        for page in PAGES:
            for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8")):
                self.assertTrue((page.parent / target).exists(), f"{page.name} links to {target}")
