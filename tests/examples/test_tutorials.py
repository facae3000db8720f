"""Follow each tutorial from an empty folder: save the blocks that have a `title`, and run the `console` sessions."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT


def environment(site):
    """This interpreter's programs come first, and pip installs into `site` with no download."""
    return os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PIP_TARGET": str(site),
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this flag inverted
    }


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda page: page.stem)
def test_a_tutorial_prints_what_it_shows(page, tmp_path):
    folder, env, checked = tmp_path / "reader", environment(tmp_path / "site"), 0
    for kind, title, body in re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', page.read_text(), re.M | re.S):
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(body)
            continue
        assert kind == "console", "every block of a tutorial is saved or run"
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", body, re.M):
            done = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
            assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
            assert doctest.OutputChecker().check_output(shown, done.stdout, doctest.ELLIPSIS), (
                f"{command}\n{done.stdout}"
            )
            checked += bool(shown)
    assert checked
