"""One module for each recipe, which builds its `Workload`: batches and evaluation sets."""

from importlib import import_module

from megatron_lite.config import Config
from megatron_lite.data.workload import Workload
from megatron_lite.parallel.context import ParallelContext


def build_workload(config: Config, parallel: ParallelContext) -> Workload:
    module = import_module(f"{__name__}.{config.recipe.name}")
    return module.build_workload(config, parallel)
