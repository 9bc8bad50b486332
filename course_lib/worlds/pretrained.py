"""Pretrained models, by name: from the cache if they are there, else from Hugging Face."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from course_lib.errors import ModelUnavailable

LANGUAGE_MODEL = "distilbert/distilgpt2"
LARGER_MODEL = "openai-community/gpt2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MEGABYTES = {LANGUAGE_MODEL: 355, LARGER_MODEL: 550, SENTIMENT_MODEL: 270}


def load(name: str, auto_class: str) -> tuple[Any, Any]:
    """The model, frozen and without dropout, and its tokenizer."""
    import transformers  # here, since it takes seconds and the toy has no use for it

    def attempt(**options: bool) -> tuple[Any, Any]:
        model = getattr(transformers, auto_class).from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # With its files missing, a tokenizer loads all the same, and is empty.
        if len(tokenizer) < model.config.vocab_size // 2:
            raise OSError("the tokenizer's files are missing")
        return model.float().eval().requires_grad_(False), tokenizer

    # The hub's client, the network stack and the weight reader each have errors of their own.
    with contextlib.suppress(Exception), without_progress_bars(transformers):
        return attempt(local_files_only=True)
    size = f" ({MEGABYTES[name]} MB, once)" if name in MEGABYTES else ""
    print(f"Downloading {name} from Hugging Face{size}.", file=sys.stderr)
    try:
        return attempt()
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ModelUnavailable(
            f"Could not load the model {name}: {cause}\n"
            "It is downloaded once from huggingface.co, with no account. Check the network "
            "connection, and that HF_HUB_OFFLINE is not set; `course doctor` shows what is in "
            "the cache. The chapters on the toy language need no model."
        ) from None


def is_cached(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, "model.safetensors"), str)


@contextlib.contextmanager
def without_progress_bars(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()
