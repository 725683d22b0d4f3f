"""Starts watching once the job has imported torch. Until then it imports nothing, so the job's set-up is unchanged."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any


class _AfterTorch:
    """An import hook that runs once."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch" or self not in sys.meta_path:
            return None
        position = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        sys.meta_path.insert(position, self)  # the caller may only be checking that torch is installed
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._start())
        return spec

    def _start(self) -> Any:
        sys.meta_path.remove(self)
        try:
            from nbpkg.monitoring.watch import watch_this_process

            watch_this_process()
        except Exception as error:  # nothing may stop the job
            print(f"nbpkg: this process is not watched: {error!r}", file=sys.stderr)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
    if (own := PathFinder.find_spec(__name__)) and own.loader:  # the one that this file hides
        sys.modules[__name__] = module_from_spec(own)
        own.loader.exec_module(sys.modules[__name__])
