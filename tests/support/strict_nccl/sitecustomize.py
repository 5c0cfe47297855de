"""Loaded into every Python process that a test starts. Installs the stand-in for NCCL once torch is imported."""

import sys
from importlib.machinery import PathFinder


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            import stand_in_cuda
            import stand_in_nccl

            stand_in_cuda.install()
            stand_in_nccl.install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, _AfterTorch())
