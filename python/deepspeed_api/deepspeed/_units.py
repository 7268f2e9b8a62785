"""Which parameters are gathered and reduced together.

A unit is a module whose call gathers all the parameters below it, so whatever it does inside is the same to the other
ranks. The units are the elements of the outermost lists of modules, the modules that are marked as leaves, and other
large children. The root has the small remainder.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from ._parameters import shape_of

_SMALL = 1 << 20  # Elements.
_OVERSIZED = 1 << 28  # A unit above this, and above a quarter of the model, is split into its children.


def _size(module: nn.Module) -> int:
    return sum(shape_of(parameter).numel() for parameter in module.parameters())


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, (nn.ModuleList, nn.Sequential))


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def find_units(root: nn.Module) -> dict[nn.Module, str]:
    """With their names, in the order of the model."""
    units: dict[nn.Module, str] = {}
    largest = max(_OVERSIZED, _size(root) // 4)

    def visit(module: nn.Module, name: str, in_list: bool) -> None:
        size = _size(module)
        if size == 0 or module in units:
            return
        can_be_unit = _is_called(module) and (size <= largest or not any(map(_size, module.children())))
        holds_others = any(_is_list(inner) or z3_leaf_module(inner) for inner in module.modules())
        if z3_leaf_module(module) or (can_be_unit and name and (in_list or (size >= _SMALL and not holds_others))):
            units[module] = name or "the model"
            return
        for key, child in module.named_children():
            visit(child, f"{name}.{key}" if name else key, _is_list(module))

    visit(root, "", in_list=False)
    return units


def bundle_names(units: dict[nn.Module, str], parameters: Iterable[nn.Parameter]) -> dict[nn.Parameter, str]:
    """A parameter that several units share is a bundle apart, so that each gathers only that of the other's."""
    users: dict[nn.Parameter, list[str]] = {parameter: [] for parameter in parameters}
    for unit, name in units.items():
        for parameter in unit.parameters():
            users.get(parameter, []).append(name)
    return {
        parameter: "the model's small parameters"
        if not names
        else names[0]
        if len(names) == 1
        else f"what {names[0]} shares with {', '.join(names[1:])}"
        for parameter, names in users.items()
    }


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get("_z3_leaf", False))


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    model._z3_leaf = flag


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def _of_classes(model: nn.Module, classes: Iterable[type | str], must_find: bool) -> list[nn.Module]:
    classes = list(classes)

    def matches(kind: type) -> bool:
        return kind in classes or kind.__name__ in classes or f"{kind.__module__}.{kind.__name__}" in classes

    found = [module for module in model.modules() if any(map(matches, type(module).__mro__))]
    if must_find and not found:
        raise ValueError(f"the model has no module of the classes {classes}.")
    return found


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    found = _of_classes(model, leaf_module_classes, raise_if_not_found)
    for module in found:
        set_z3_leaf_module(module, True)
    return found


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    found = _of_classes(model, leaf_module_classes, raise_if_not_found)
    for module in found:
        set_z3_leaf_module(module, False)
    return found


def mark_leaves(model: nn.Module, block: dict[str, list[str]]) -> None:
    """From the configuration's zero_optimization.leaf_module."""
    set_z3_leaf_modules(model, block.get("classes", []), raise_if_not_found=False)
    for name, module in model.named_modules():
        if name in block.get("names", []) or name.endswith(tuple(block.get("name_suffixes", []))):
            set_z3_leaf_module(module, True)
