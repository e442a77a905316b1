"""Compiles the native modules with ninja. It needs neither a GPU nor PyTorch."""

import functools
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
KERNELS, CUDNN = "fusedconv._kernels", "fusedconv._cudnn"
DEFAULT_CUDA = 13
DEFAULT_ARCHITECTURES = "8.0 8.6 8.9 9.0 10.0 12.0"
CXX = os.environ.get("CXX", "c++")


def say(message: str) -> None:
    print(f"fusedconv: {message}", file=sys.stderr)


def cuda_major(nvcc: str) -> int:
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return int(next(iter(re.findall(r"release (\d+)\.", printed)), 0))


@functools.cache
def find_nvcc() -> str | None:
    """FUSEDCONV_CUDA_HOME's if that is set, or else the first of CUDA 13, local or from a wheel."""
    if home := os.environ.get("FUSEDCONV_CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin")
    folders = [f"{os.environ.get('CUDA_HOME')}/bin", os.environ.get("PATH"), "/usr/local/cuda/bin"]
    folders += [f"{entry}/nvidia/cu{DEFAULT_CUDA}/bin" for entry in sys.path]
    found = filter(None, (shutil.which("nvcc", path=folder) for folder in folders))
    return next((nvcc for nvcc in found if cuda_major(nvcc) == DEFAULT_CUDA), None)


def find_ninja() -> list[str]:
    if importlib.util.find_spec("ninja") is not None:
        return [sys.executable, "-m", "ninja"]
    return ["ninja"] if shutil.which("ninja") else []


def missing_toolchain() -> str | None:
    if sys.platform != "linux":
        return "the native code needs Linux"
    if find_nvcc() is None:
        return f"no nvcc was found (it must be CUDA {DEFAULT_CUDA}'s, or in FUSEDCONV_CUDA_HOME)"
    if shutil.which(shlex.split(CXX)[0]) is None:
        return f"the C++ compiler {CXX!r} was not found"
    if importlib.util.find_spec("pybind11") is None or not find_ninja():
        return "pybind11 or ninja is not installed"
    return None


class Toolkit:
    """The CUDA toolkit, and the places where cuDNN's files may be."""

    def __init__(self, nvcc: str) -> None:
        self.nvcc = nvcc
        # nvcc may be a wrapper script, so ask it where it lives.
        dry_run = self._ask("--dryrun", "-E", "-x", "cu", os.devnull)
        self.home = Path(re.findall(r"#\$ TOP=(.*)", dry_run)[0]).resolve()
        self.major = cuda_major(nvcc)
        wheels = ["", "nvidia/cudnn", f"nvidia/cu{self.major}", "nvidia/cuda_nvrtc"]
        self.prefixes = [
            *(
                Path(os.environ[v])
                for v in ("CUDNN_FRONTEND_HOME", "CUDNN_HOME")
                if v in os.environ
            ),
            self.home,
            *(Path(entry, wheel) for entry in sys.path for wheel in wheels),
            Path("/usr"),
        ]

    def _ask(self, *arguments: str) -> str:
        done = subprocess.run([self.nvcc, *arguments], capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    def folder_of(self, name: str) -> Path:
        multiarch = sysconfig.get_config_var("MULTIARCH")
        folders = ["include", "lib64", "lib", f"include/{multiarch}", f"lib/{multiarch}"]
        for prefix in self.prefixes:
            for folder in folders:
                if (prefix / folder / name).exists():
                    return (prefix / folder).resolve()
        raise FileNotFoundError(name)

    def architectures(self) -> list[str]:
        requested = os.environ.get("TORCH_CUDA_ARCH_LIST")
        names = (requested or DEFAULT_ARCHITECTURES).replace(";", " ").split()
        for name in names:
            if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name):
                sys.exit(f"fusedconv: TORCH_CUDA_ARCH_LIST takes entries like 9.0+PTX, not {name}")
        usable = [name for name in names if major(name) >= 8]
        if not usable:
            sys.exit(f"fusedconv: the kernels need compute capability 8.0 or later, not {names}")
        if requested:
            return usable
        known = self._ask("--list-gpu-code").split()
        *older, newest = (name for name in usable if f"sm_{number(name)}" in known)
        return [*older, f"{newest}+PTX"]


def number(architecture: str) -> str:
    return architecture.removesuffix("+PTX").replace(".", "")


def major(architecture: str) -> int:
    return int(architecture.partition(".")[0])


def gencode_flags(architectures: list[str]) -> list[str]:
    return [
        f"-gencode=arch=compute_{number(name)},code={kind}_{number(name)}"
        for name in architectures
        for kind in (("sm", "compute") if name.endswith("+PTX") else ("sm",))
    ]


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
        toolkit = Toolkit(str(find_nvcc()))
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        edges = []
        for extension in list(self.extensions):
            try:
                edges += self._edges(extension, toolkit, folder)
            except FileNotFoundError as error:
                if extension.name != CUDNN:
                    raise
                self.extensions.remove(extension)
                say(
                    f"{error} was not found, so convolutions will use plain PyTorch. Install "
                    "the build requirements, or set CUDNN_FRONTEND_HOME and CUDNN_HOME."
                )
        (folder / "build.ninja").write_text(NINJA_RULES + "".join(edges))
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        subprocess.run([*find_ninja(), "-C", str(folder), "-j", jobs], check=True)

    def _edges(self, extension: Extension, toolkit: Toolkit, folder: Path) -> list[str]:
        import pybind11

        architectures = toolkit.architectures()
        headers = ["cuda_runtime_api.h"]
        libraries = ["libcudart_static.a"]
        if extension.name == CUDNN:
            headers += ["cudnn_frontend.h", "cudnn.h", "nvrtc.h"]
            # With no rpath these resolve to the copies that PyTorch has loaded.
            libraries += ["libcudnn.so.9", f"libnvrtc.so.{toolkit.major}"]
        includes = [pybind11.get_include(), sysconfig.get_path("include")]
        includes += [str(toolkit.folder_of(header)) for header in headers]
        common = ["-std=c++17", "-DNDEBUG", f"-I{ROOT / 'include'}"]
        cxx = [*shlex.split(CXX), *common, "-O2", "-Wall", "-fPIC", "-fvisibility=hidden"]
        cxx += [f"-isystem{path}" for path in includes if path != "/usr/include"]
        cxx += ["-DCUDNN_FRONTEND_SKIP_JSON_LIB"]
        nvcc = [toolkit.nvcc, *common, "-O3", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"]
        nvcc += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
        if extension.name == KERNELS:
            cxx += [f'-DFUSEDCONV_ARCHITECTURES="{" ".join(architectures)}"']

        edges, objects = [], []
        for source in (ROOT / name for name in extension.sources):
            objects.append(folder / f"{source.name}.o")
            targets = ["9.0a"] if source.parent.name == "hopper" else architectures
            compiler = nvcc + gencode_flags(targets) if source.suffix == ".cu" else cxx
            edges.append(ninja_edge(objects[-1], [source], compiler, "compile"))
        link = [*shlex.split(CXX), "-shared", "-s", *map(str, objects)]
        for library in libraries:
            link += [f"-L{toolkit.folder_of(library)}", f"-l:{library}"]
        # PyTorch has its own copies of the frontend's and the CUDA runtime's symbols.
        link += ["-Wl,--exclude-libs,ALL", f"-Wl,--version-script={ROOT / 'csrc/exports.map'}"]
        link += ["-ldl", "-lrt", "-pthread"]
        output = Path(self.get_ext_fullpath(extension.name)).resolve()
        return [*edges, ninja_edge(output, objects, link, "link")]


def extensions() -> list[Extension]:
    if reason := missing_toolchain():
        say(f"{reason}, so the package will run on plain PyTorch.")
        return []
    kernels = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*.cu"))
    return [
        Extension(CUDNN, ["csrc/conv_plan.cpp", "csrc/cudnn_module.cpp"]),
        Extension(KERNELS, ["csrc/kernels_module.cpp", *kernels]),
        Extension("fusedconv._guards", ["csrc/guards_module.cpp"]),
    ]


setup(ext_modules=extensions(), cmdclass={"build_ext": NinjaBuild})
