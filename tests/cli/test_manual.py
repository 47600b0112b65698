"""The manual's links, code and generated parts."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def read_code(page, folder):
    """The page's programs. A block that starts with a file's name in a comment is added to that file instead, and one
    that does not start by importing something continues the program before it."""
    programs = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if name := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            with (folder / name[1]).open("a") as file:
                file.write(code)
        elif language == "python" and programs and not re.search(r"^import ", code, re.MULTILINE):
            programs[-1] += code
        elif language == "python":
            programs.append(code)
    return programs


def run(code, folder):
    (folder / "example.py").write_text(code)
    environment = os.environ | {"OPRKIT_CACHE_DIR": str(folder)} if ".tune(" in code else None
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, env=environment, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page
def test_the_code_runs(page, tmp_path):
    for program in read_code(page, tmp_path):
        run(program, tmp_path)


def test_the_guides_plugin_passes_its_spec_file(handle, tmp_path):
    read_code(DOCS / "guides" / "extending.md", tmp_path)
    arguments = ["check", "specs.yaml", "--jobs", "1", "--device", str(handle.device)]
    assert "6 passed" in run(f"import swiglu\nfrom oprkit.cli import app\napp({arguments})", tmp_path)


def test_the_guides_algorithm_passes_the_checker(cuda_handle, tmp_path):
    read_code(DOCS / "guides" / "extending.md", tmp_path)
    imports = "import numpy, oprkit, word_copy\nfrom oprkit.testing import Checker"
    check = "Checker(oprkit.create_handle(), 'Relayout').check('word_copy', src=numpy.arange(999, dtype='int32'))"
    assert run(f"{imports}\nprint(*{check})", tmp_path) == "word_copy\n"


def test_the_chart_shows_the_tables_of_the_performance_page():
    script = runpy.run_path(str(DOCS / "chart.py"))
    assert {"Prefill", "Backward", "Decode", "Convolution"} <= script["ratios"]().keys()
    assert script["CHART"].read_text() == script["chart"](), "run python docs/chart.py"


def test_the_support_table_is_what_the_algorithms_say():
    script = runpy.run_path(str(DOCS / "support_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/support_table.py"
