"""attnx inside Hugging Face transformers. Importing this package does not import transformers."""

from typing import TypeVar

from torch import nn

from attnx._integrations.transformers._hook import register_name

__all__ = ["enable", "register_name"]

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model) -> Model:
    """Run the attention of a transformers model through attnx, in place, and return the model.

    This is what loading it with `attn_implementation="attnx"` does. The weights and the saved files stay as
    they are. `model` may also be a module that holds transformers models, such as a PEFT wrapper.

    Raises:
        InvalidInputError: attnx can reach none of the model's attention layers. The model is left as it was.
    """
    from attnx._integrations.transformers._setup import switch

    switch(model)
    return model
