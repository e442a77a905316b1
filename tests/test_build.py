import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from fusedconv.backends.cuda.cudnn import gate
from tests.helpers import ROOT, run_python

NO_PYTHON_HEADERS = """
import sysconfig
get_path = sysconfig.get_path
sysconfig.get_path = lambda name, *a, **k: "." if name == "include" else get_path(name, *a, **k)
"""


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("compiler", "prelude", "remedy"),
    [
        ("absent++", "", "'absent++' was not found (install g++"),
        (sys.executable, NO_PYTHON_HEADERS, "Python.h was not found (install python3."),
    ],
    ids=["compiler", "Python.h"],
)
def test_without_a_toolchain_the_package_builds_says_so_and_works(
    compiler, prelude, remedy, tmp_path
):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("fusedconv", "include"):
        ignore = shutil.ignore_patterns("*.so")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    script = f"{prelude}import runpy; runpy.run_path('setup.py')"
    built = subprocess.run(
        [sys.executable, "-c", script, "-q", "build", "--build-lib", site],
        cwd=source,
        env=os.environ | {"CXX": compiler},
        capture_output=True,
        text=True,
    )
    assert built.returncode == 0, built.stderr
    [said] = [line for line in built.stderr.splitlines() if line.startswith("fusedconv:")]
    assert remedy in said and said.endswith("will run on plain PyTorch.")
    assert files_in(site / "fusedconv/include") == files_in(ROOT / "include")
    printed = run_python(
        """
        import torch, fusedconv
        y = fusedconv.conv_bias_act(torch.ones(1, 2, 2), torch.ones(1, 1, 2, 2))
        print(fusedconv.__file__, float(y))
        """,
        cwd=site,
    )
    assert printed.split() == [str(site / "fusedconv/__init__.py"), "4.0"]


@pytest.mark.parametrize("name", ["_cudnn", "_kernels"])
def test_a_native_module_links_none_of_nvidias_libraries(name):
    found = importlib.util.find_spec(f"fusedconv.{name}") or pytest.skip("it is not built")
    printed = subprocess.run(["readelf", "-d", found.origin], capture_output=True, text=True).stdout
    needed = re.findall(r"Shared library: \[(.*)\]", printed)
    assert needed and not [library for library in needed if library.startswith(("libcu", "libnv"))]


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no cuDNN")
def test_the_cudnn_module_binds_pytorchs_cudnn():
    assert pytest.importorskip("fusedconv._cudnn").runtime_version() == gate.cudnn_version()
