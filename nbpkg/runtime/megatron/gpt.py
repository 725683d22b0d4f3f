"""Import and initialize megatron-core without CUDA, Transformer Engine or a launcher."""

import atexit
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import distributed

from nbpkg.errors import require
from nbpkg.runtime.devices import why_absent
from nbpkg.runtime.megatron.shims import cuda_shims
from nbpkg.runtime.processes import LOOPBACK
from nbpkg.runtime.ranks import BACKENDS, is_distributed


@contextmanager
def quietly() -> Iterator[None]:
    """Silences Megatron, which warns of each missing CUDA library and prints this machine's paths."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


with quietly():
    require("megatron.core.models.gpt.gpt_layer_specs", "megatron-core")
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel as MegatronGPT


class GPTModel(MegatronGPT):
    """Megatron's GPT, with the CUDA shims around each call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with cuda_shims(next(self.parameters()).device):
            return super().__call__(*args, **kwargs)


def start_megatron(tp: int | None = None) -> None:
    """Joins a process group of one, unless there is one already. Megatron's layers need one.

    With `tp`, its groups are recreated, for that tensor-parallel size.
    """
    with mock.patch.dict(os.environ, {} if is_distributed() else LOOPBACK):
        if not distributed.is_initialized():
            backend = next(name for kind, name in BACKENDS.items() if not why_absent(kind))
            distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        if tp:
            parallel_state.destroy_model_parallel()
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(tp or 1, create_gloo_process_groups=False)
