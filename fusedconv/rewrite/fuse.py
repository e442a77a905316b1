"""fuse and unfuse: a model's own layers, fused in place and still trainable."""

from fusedconv.rewrite.guards import has_foreign_forward
from fusedconv.rewrite.runtime import Plan, has_work, install, uninstall
from fusedconv.runtime import methods
from fusedconv.runtime.freeze import Model, check_model


def fuse(model: Model, *, channels_last: bool = True) -> Model:
    """Fuses each convolution of `model` with the batch norm, add and activation that follow it.

    It works in place and returns the model. Parameters, their strides and the `state_dict` stay as
    they are. `channels_last=False` keeps the layout of every feature map too.
    """
    for module in unfuse(model).modules():
        if has_work(module) and not has_foreign_forward(module):
            install(module, Plan(channels_last=channels_last, trainable=True))
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse` or `freeze`, in place, and returns the model."""
    check_model(model)
    for module in model.modules():
        uninstall(module)
        methods.uninstall(module)
    return model
