"""The README's example runs as it is written, and the manual's links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

from tests.ranks import free_port

ROOT = Path(__file__).parents[1]


def test_the_example_learns_on_two_ranks(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example + "assert loss < 1e-2\nmodel.check_replicas()\n")
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    command = [sys.executable, *launch.split(), "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("loss") == 2


def test_links_and_anchors_exist():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"
