"""Has Triton remember the types that it works out, which otherwise take a third of its interpreter's time.

The patches only skip repeated work. The tests that start a process of their own run without them.
"""

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _remember(owner, name, key):
    original, known = getattr(owner, name), {}

    def remembered(*arguments, **options):
        if (found := known.get(inputs := key(*arguments, **options))) is None:
            found = known[inputs] = original(*arguments, **options)
        return found

    setattr(owner, name, remembered)


def _copy_attributes(kind, key):
    """Instances of `kind` with the same key start as copies of the first."""
    original, known = kind.__init__, {}

    def initialise(self, *arguments):
        if (attributes := known.get(inputs := key(*arguments))) is None:
            original(self, *arguments)
            known[inputs] = vars(self).copy()
        else:
            self.__dict__ = attributes.copy()

    kind.__init__ = initialise


def _sides(shape):
    return tuple(getattr(side, "value", side) for side in getattr(shape, "values", shape))


def install():
    _copy_attributes(tl.block_type, lambda element_ty, shape: (element_ty.name, _sides(shape)))
    _remember(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    _remember(
        TritonSemantic,
        "computation_type_impl",
        lambda _, a, a_is_scalar, b, *flags: (a.name, a_is_scalar, b.name, flags),
    )

    new_tensor, broadcast, tensors = tl.tensor.__init__, TritonSemantic.broadcast_impl_value, {}

    def initialise_tensor(self, handle, type):
        if (attributes := tensors.get(type.name)) is None:
            new_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        else:
            self.__dict__ = attributes | {"handle": handle}

    def broadcast_unless_alike(self, left, right):
        if left.shape is right.shape or _sides(left.shape) == _sides(right.shape):
            return left, right
        return broadcast(self, left, right)

    tl.tensor.__init__, TritonSemantic.broadcast_impl_value = initialise_tensor, broadcast_unless_alike
