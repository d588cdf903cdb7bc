"""Makes torch.compile treat a symbol as Python would. Every other operand fares as before.

Left alone, it compares a symbol with a changing number by identity or not at all, knows no `~` for it in torch 2.9,
and runs the forward of an autograd Function on it with no word to us.
"""

from __future__ import annotations

import operator
from typing import Any

from torch._dynamo import utils, variables

from torch_bsattn._mask.flex.symbol import BINARY, MIRRORED, Symbol

# For each operator, the method of a symbol on its left, and of one on its right.
_METHODS: dict[Any, tuple[str, str]] = {
    **{getattr(operator, name): (f"__{name}__", f"__{mirrored}__") for name, mirrored in MIRRORED.items()},
    **{getattr(operator, f"__{name}__"): (f"__{name}__", f"__r{name}__") for name in BINARY},
    **{getattr(operator, f"__i{name}__"): (f"__i{name}__", f"__r{name}__") for name in BINARY},
    **dict.fromkeys((bool, operator.truth, operator.not_), ("__bool__", "")),
    operator.invert: ("__invert__", ""),
}
_NUMBERS = (variables.ConstantVariable, variables.SymNodeVariable, variables.NumpyNdarrayVariable)

# A recording pushes a function mode and pops it again, which inside a checkpoint would count as a side effect.
with_side_effects = utils._disable_side_effect_safety_checks_for_current_subtracer


def _is_symbol(variable: Any) -> bool:
    return type(variable) is variables.UserDefinedObjectVariable and type(variable.value) is Symbol


def _teach_operators() -> None:
    builtin: Any = variables.BuiltinVariable
    make_handler = builtin._make_handler

    def symbols_first(function: Any, types: list[type], has_kwargs: bool) -> Any:
        usual = make_handler(function, types, has_kwargs)
        if variables.UserDefinedObjectVariable not in types or has_kwargs or function not in _METHODS:
            return usual
        on_left, on_right = _METHODS[function]

        def handler(tx: Any, args: Any, kwargs: Any) -> Any:
            if _is_symbol(args[0]):
                return args[0].call_method(tx, on_left, args[1:], {})
            if _is_symbol(args[-1]) and isinstance(args[0], _NUMBERS):
                return args[1].call_method(tx, on_right, args[:1], {})
            return usual(tx, args, kwargs)

        return handler

    builtin._make_handler = staticmethod(symbols_first)
    builtin.call_function_handler_cache.clear()


def _teach_functions() -> None:
    function: Any = variables.AutogradFunctionVariable
    call_apply = function.call_apply

    def noted(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        for symbol in filter(_is_symbol, [*args, *kwargs.values()]):
            symbol.call_method(tx, "_note_function", [], {})
        return call_apply(self, tx, args, kwargs)

    function.call_apply = noted


_teach_operators()
_teach_functions()
