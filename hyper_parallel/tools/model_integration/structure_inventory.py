"""What a model or a model folder is made of, and how two models differ."""

from hyper_parallel.tools.model_integration.differences import (
    DifferenceCategory,
    InventoryDifference,
    diff_inventories,
)
from hyper_parallel.tools.model_integration.inventory import ModelInventory, build_model_inventory
from hyper_parallel.tools.model_integration.model_folder import inspect_local_model_assets

__all__ = [
    "DifferenceCategory",
    "InventoryDifference",
    "ModelInventory",
    "build_model_inventory",
    "diff_inventories",
    "inspect_local_model_assets",
]
