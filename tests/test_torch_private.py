import re
from pathlib import Path

from fusedconv import torch_private
from tests.helpers import run_python


def test_the_import_checks_each_private_function_that_is_called():
    source = Path(torch_private.__file__).read_text()
    used = set(re.findall(r"\b_C\.((?:_\w+\.|eval_frame\.|guards\.)*\w+)", source))
    checked = (torch_private._NEEDED + torch_private._NEEDED_FOR_CUDA).split()
    optional = {
        "__file__",
        "_cudnn.getVersionInt",
        "_get_cudnn_allow_tf32",
        "_get_cublas_allow_tf32",
    }
    assert used - optional <= set(checked) and len(used) > 50


def test_a_pytorch_that_lacks_one_is_refused_in_a_sentence():
    printed = run_python("""
        import torch
        del torch._C._select_conv_backend
        try:
            import fusedconv
        except ImportError as error:
            print(error)
    """)
    assert re.match(r"fusedconv needs torch._C._select_conv_backend, which PyTorch 2\.", printed)
