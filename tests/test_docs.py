"""The examples in the README and the docs."""

import re
import shlex
import textwrap

import pytest
import torch
import torch.nn.functional as F

from fusedconv.cli import bench
from fusedconv.cli.main import parse
from tests.helpers import ROOT, assert_close, noise, run_python

PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?) *```", PAGES[page], re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def python_examples():
    """One that names the GPU needs it, unless it asks whether there is one."""
    for page in PAGES:
        for number, code in enumerate(blocks(page, "python"), 1):
            needs_gpu = re.search(r'"cuda"|\.cuda\(\)', code) and "is_available" not in code
            marks = [pytest.mark.gpu] if needs_gpu else []
            yield pytest.param(code, id=f"{page}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(python_examples()))
def test_a_python_example_runs(code):
    printed = run_python(code)
    if "resnet50" in code and "explain" in code:
        assert "53 of 53 convolutions fused" in printed


def test_the_commands_have_options_and_suites_that_exist():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [found[1] for line in lines if (found := re.search("-m fusedconv (.*)", line))]
    assert commands
    for command in commands:
        arguments = parse(shlex.split(command, comments=True))
        assert set(getattr(arguments, "suites", ())) <= set(bench.SUITES), command


def test_the_lines_to_migrate_with_bring_the_names_that_upstream_imports():
    lines = [line for block in blocks("migrating.md", "diff") for line in block.splitlines()]
    added = [line[1:] for line in lines if line[0] == "+"]
    names = (
        "ConvBias, FusedLeakyReLU, conv2d_gradfix, fused_bias_leakyrelu, FusedNonlinearity, Blur"
    )
    run_python("\n".join([*added, names, "from torch_utils.ops import filtered_lrelu"]))


def test_the_line_for_grid_samples_gradient_gives_it():
    (line,) = blocks("migrating.md", "text")
    x, grid, dy = noise(1, 2, 5, 5, grad=True), noise(1, 3, 3, 2), noise(1, 2, 3, 3)
    exec(line, names := {"torch": torch, "grad_output": dy, "input": x, "grid": grid})
    y = F.grid_sample(x, grid, align_corners=False)
    assert_close(names["grad_input"], torch.autograd.grad(y, x, dy)[0])


@pytest.mark.parametrize("page", PAGES)
def test_each_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = ROOT / ("" if page == "README.md" else "docs") / (path or page)
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"
