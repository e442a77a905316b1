"""Runs the kernels' tests under a tool of compute-sanitizer: sanitize.py TOOL [PYTEST ARGS]."""

import os
import re
import subprocess
import sys

KERNELS = (
    "batch_norm",
    "bias_act",
    "depthwise",
    "depthwise_gradient",
    "expansion",
    "filtered_lrelu",
    "first_layer",
    "general_kernel",
    "group_norm_kernels",
    "grouped_gradient",
    "hopper",
    "hopper_slices",
    "layer_norm_kernel",
    "pointwise",
    "resizing_kernel",
    "squeeze_kernels",
    "transpose_kernel",
    "upfirdn2d",
    "weights",
)
FILES = [f"tests/test_{name}.py" for name in KERNELS]
# Too slow there, or they use the profiler, which cannot run beside the sanitizer.
LEFT_OUT = ["billion", "gradcheck", "hundreds", "kinks", "one_kernel", "one_launch", "tuner"]
# One of cuDNN's engines for its layer faults under racecheck, also when PyTorch alone runs it.
FAULTS_UNDER_RACECHECK = "a_cast_a_comparison"
# Others' kernels whose reads initcheck takes for faults. docs/architecture.md says why.
HARMLESS = re.compile(r"at::native::reduce_kernel|cudnn::\S*(nchwToNhwc|nhwcToNchw)Kernel")
READ_DETAILS = re.compile(r"=+ *(Uninitialized|by thread|Address|$)")


def main(tool: str, *arguments: str) -> int:
    options, left_out = ["--kernel-name", "kns=fusedconv", "--error-exitcode", "1"], LEFT_OUT
    if tool == "racecheck":
        left_out = [*LEFT_OUT, FAULTS_UNDER_RACECHECK]
    if tool == "initcheck":
        # It must see PyTorch's kernels too, since they write the inputs and read the results.
        options, left_out = ["--print-limit", "0"], [*LEFT_OUT, "many_blocks", "65535"]
    command = ["compute-sanitizer", "--tool", tool, "--show-backtrace", "no", *options]
    command += [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *FILES, *arguments]
    command += ["-k", f"not ({' or '.join(left_out)})"]
    environment = os.environ | {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "FUSEDCONV_STRICT": "1",
        "FUSEDCONV_TEST_EXAMPLES": "10",
    }
    reports = harmless = 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if tool == "initcheck" and "=========" in line and "SUMMARY" not in line:
                reports += "Uninitialized" in line
                is_harmless = HARMLESS.search(line) is not None
                harmless += is_harmless
                if is_harmless or READ_DETAILS.match(line):
                    continue
            print(line, end="", flush=True)
    if tool == "initcheck":
        print(f"{reports} reads of unwritten memory, {harmless} of them by PyTorch or cuDNN")
    return process.returncode or int(reports > harmless)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
