"""Loading a model or a tokenizer by its name on Hugging Face, or from a folder."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainbench.core.errors import BadInput
from trainbench.core.files import expanded

MAX_REASON_CHARACTERS = 300


@contextmanager
def loading_from(name: str, role: str) -> Iterator[str]:
    """Yield what to pass to `from_pretrained`. `role` says what the name is, such as its key."""
    try:
        yield str(expanded(name))
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:MAX_REASON_CHARACTERS]
        raise BadInput(
            f"Cannot load {name} ({role}). It should be a name on Hugging Face, or a model's "
            f"folder. {reason}"
        ) from error
