"""Chooses the device that PyTorch trains on."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ._error import Error

if TYPE_CHECKING:
    import torch

_REMEDY = (
    "Install a PyTorch that suits this GPU and its driver, ask for another GPU with `gpu`, "
    "or train on the CPU with `gpus = 0`"
)


def device() -> torch.device:
    """Returns the CUDA device if there is one, and otherwise the CPU.

    A process that was assigned a GPU and cannot use it gets an `Error`, because training on the
    CPU would take far longer, and might be paid for at a GPU's price.
    """
    import torch

    if torch.cuda.is_available():
        # Under torchrun, each process takes a GPU of its own, unless the script has chosen one.
        if "LOCAL_RANK" in os.environ and torch.cuda.current_device() == 0:
            torch.cuda.set_device(max(int(os.environ["LOCAL_RANK"]), 0) % torch.cuda.device_count())
        try:
            # CUDA counts as available even on a card that this PyTorch has no kernels for.
            torch.ones(1, device="cuda").add(1).item()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            message = f"PyTorch {torch.__version__} cannot run on this GPU: {cause}. {_REMEDY}"
            raise Error(message) from error
        return torch.device("cuda")
    # Apple's GPU can be assigned to make jobs take turns, but it is not a CUDA device.
    if os.environ.get("SCHEDHOST_GPUS", "0") == "0" or torch.backends.mps.is_available():
        return torch.device("cpu")
    if torch.version.cuda:
        cause = f"it needs an NVIDIA driver for CUDA {torch.version.cuda}, and finds no usable GPU"
    else:
        cause = "it was built without CUDA"
    problem = f"this job was given a GPU, but PyTorch {torch.__version__} cannot use it"
    raise Error(f"{problem}: {cause}. {_REMEDY}")
