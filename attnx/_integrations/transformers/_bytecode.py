"""What a module's class does, read from its bytecode, since a class defined in a notebook has no source."""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType

from transformers import PreTrainedModel

# functools.cache itself, under a type that lets mypy see a class as hashable.
_once_per_class: Callable[[Callable[..., bool]], Callable[..., bool]] = functools.cache


def _methods(module_class: type) -> Iterator[FunctionType]:
    """The class's methods beyond those of PreTrainedModel, without their decorators."""
    bases = (base for base in module_class.__mro__ if base not in PreTrainedModel.__mro__)
    members = (member for base in bases for member in vars(base).values() if inspect.isfunction(member))
    return filter(inspect.isfunction, map(inspect.unwrap, members))


def _interface_callers(module_class: type) -> list[CodeType]:
    codes = (method.__code__ for method in _methods(module_class))
    return [code for code in codes if "ALL_ATTENTION_FUNCTIONS" in code.co_names]


@_once_per_class
def uses_interface(module_class: type) -> bool:
    """Whether the class looks up its attention function in transformers' attention interface."""
    return bool(_interface_callers(module_class))


@_once_per_class
def passes_keyword(module_class: type, keyword: str) -> bool:
    """Whether a method that calls the attention function names this keyword argument."""
    constants = (constant for code in _interface_callers(module_class) for constant in code.co_consts)
    return any(keyword in (x if isinstance(x, tuple) else (x,)) for x in constants)


@_once_per_class
def calls_post_init(model_class: type) -> bool:
    """Whether its constructor announces that the layers are built, as transformers asks of every model."""
    constructors = (method for method in _methods(model_class) if method.__name__ == "__init__")
    return any("post_init" in method.__code__.co_names for method in constructors)


@_once_per_class
def may_build_after_post_init(model_class: type) -> bool:
    """Whether its constructor, if not one of transformers' own, does anything after post_init."""
    constructor = next(method for method in _methods(model_class) if method.__name__ == "__init__")
    names = [x.argval for x in dis.get_instructions(constructor) if x.opcode in dis.hasname]
    return not constructor.__module__.startswith("transformers.") and names[-1:] != ["post_init"]


@_once_per_class
def tests_mask_for_tensor(module_class: type) -> bool:
    """Whether a method, or a function that it names, asks if an attention mask is a torch.Tensor."""
    methods = list(_methods(module_class))
    named = (method.__globals__.get(name) for method in methods for name in method.__code__.co_names)
    helpers = {x for x in named if inspect.isfunction(x) and x.__module__ == module_class.__module__}
    is_model = issubclass(module_class, PreTrainedModel)
    return any(_tests_mask(inspect.unwrap(x).__code__, is_model) for x in (*methods, *helpers))


def _tests_mask(code: CodeType, is_model: bool) -> bool:
    """Find isinstance(mask, Tensor), is_tensor(mask) or type(mask) is Tensor, whatever the mask's name."""
    if not {"Tensor", "is_tensor"} & set(code.co_names):
        return False
    names = [str(x.argval) for x in dis.get_instructions(code) if x.opname.startswith("LOAD_")]
    if is_model:  # until a model has made its mask, the name holds the caller's tensor
        made = (index for index, name in enumerate(names) if re.fullmatch("create_.*_mask", name))
        names = names[next(made, len(names)) :]
    for index, name in enumerate(names[:-1]):
        compares_type = name in ("isinstance", "type") and "Tensor" in names[index + 2 : index + 6]
        if (compares_type or name == "is_tensor") and "mask" in names[index + 1]:
            return True
    return False
