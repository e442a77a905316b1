"""Compiles the native modules with ninja. It needs neither a CUDA toolkit nor PyTorch."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CXX = shlex.split(os.environ.get("CXX") or "c++")

# Each module's sources, and the headers of NVIDIA's that they need.
MODULES = {
    "fusedconv._cudnn": (
        ["csrc/conv_plan.cpp", "csrc/cudnn_module.cpp"],
        ["cudnn_frontend.h", "cudnn.h", "nvrtc.h", "cuda_runtime.h", "crt/host_config.h"],
    ),
    "fusedconv._kernels": (["csrc/kernels_module.cpp"], ["cuda.h"]),
    "fusedconv._guards": (["csrc/guards_module.cpp"], []),
}
# Where wheels put those, below site-packages. Triton's is the one of PyTorch's that has crt/.
WHEELS = [
    "",
    "nvidia/cudnn_jit",
    "nvidia/cudnn",
    "nvidia/cu13",
    "nvidia/cuda_runtime",
    "nvidia/cuda_nvrtc",
    "triton/backends/nvidia",
]


def say(message: str) -> None:
    print(f"fusedconv: {message}", file=sys.stderr)


def find_ninja() -> list[str]:
    if importlib.util.find_spec("ninja") is not None:
        return [sys.executable, "-m", "ninja"]
    return ["ninja"] if shutil.which("ninja") else []


def missing_toolchain() -> str | None:
    if sys.platform != "linux":
        return "the native code needs Linux"
    if shutil.which(CXX[0]) is None:
        return f"the C++ compiler {CXX[0]!r} was not found (install g++, or set CXX)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}"
        return f"Python.h was not found (install {package}-dev or {package}-devel)"
    if importlib.util.find_spec("pybind11") is None or not find_ninja():
        return "pybind11 or ninja was not found (install both with pip)"
    return None


def header_folders() -> list[Path]:
    """In the order of the search. A toolkit comes last, as it may be of any age."""
    prefixes = [os.environ.get("CUDNN_FRONTEND_HOME"), os.environ.get("CUDNN_HOME")]
    prefixes += [Path(entry, wheel) for entry in sys.path for wheel in WHEELS]
    prefixes += [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [Path(prefix, "include").resolve() for prefix in prefixes if prefix]
    return [folder for folder in folders if folder.is_dir() and folder != ROOT / "include"]


def missing_header(headers: list[str]) -> str | None:
    system = Path("/usr/include")
    folders = [*header_folders(), system, system / (sysconfig.get_config_var("MULTIARCH") or "")]
    return next((h for h in headers if not any((f / h).exists() for f in folders)), None)


def ninja_path(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def ninja_edge(output: Path, inputs: list[Path], command: list[str], rule: str) -> str:
    return (
        f"build {ninja_path(output)}: {rule} {' '.join(map(ninja_path, inputs))}\n"
        f"  run = {shlex.join(command).replace('$', '$$')}\n"
    )


NINJA_RULES = """\
rule compile
  command = $run -MD -MF $out.d -c $in -o $out
  description = compiling $in
  depfile = $out.d
  deps = gcc
rule link
  command = $run -o $out
  description = linking $out
"""


class NinjaBuild(build_ext):
    def run(self) -> None:
        if self.inplace:  # torch.compile finds our backend by its entry point.
            self.run_command("egg_info")
        super().run()

    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        edges = [edge for extension in self.extensions for edge in self._edges(extension, folder)]
        (folder / "build.ninja").write_text(NINJA_RULES + "".join(edges))
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        subprocess.run([*find_ninja(), "-C", str(folder), "-j", jobs], check=True)

    def _edges(self, extension: Extension, folder: Path) -> list[str]:
        import pybind11

        includes = [pybind11.get_include(), sysconfig.get_path("include"), *header_folders()]
        cxx = [*CXX, "-std=c++17", "-DNDEBUG", "-Wall", "-fPIC", "-fvisibility=hidden"]
        # Naming /usr/include would break the standard library's #include_next.
        cxx += [f"-isystem{path}" for path in includes if path != Path("/usr/include")]
        objects = {ROOT / name: folder / f"{Path(name).stem}.o" for name in extension.sources}
        edges = []
        for source, built in objects.items():
            # The frontend's file is the slowest to compile, and little of a call is spent in it.
            level = "-O1" if source.name == "conv_plan.cpp" else "-O2"
            edges.append(ninja_edge(built, [source], [*cxx, level], "compile"))
        link = [*CXX, "-shared", "-s", *map(str, objects.values()), "-ldl", "-pthread"]
        # PyTorch has its own copy of the frontend's symbols.
        link += [f"-Wl,--version-script={ROOT / 'csrc/exports.map'}"]
        output = Path(self.get_ext_fullpath(extension.name)).resolve()
        return [*edges, ninja_edge(output, list(objects.values()), link, "link")]


def extensions() -> list[Extension]:
    if reason := missing_toolchain():
        say(f"{reason}, so the package will run on plain PyTorch.")
        return []
    found = []
    for name, (sources, headers) in MODULES.items():
        if header := missing_header(headers):
            say(
                f"{header} was not found, so {name} is not built and plain PyTorch will do its "
                "work. Install the build requirements, or set CUDNN_FRONTEND_HOME, CUDNN_HOME or "
                "CUDA_HOME."
            )
        else:
            found.append(Extension(name, sources))
    return found


setup(ext_modules=extensions(), cmdclass={"build_ext": NinjaBuild})
