"""The reward of the GPT-2 worlds: a sentiment classifier's probability of "positive"."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from course_lib.errors import InputError
from course_lib.files import write_whole
from course_lib.hardware.devices import choose_device
from course_lib.hardware.memory import explaining_memory
from course_lib.hardware.padding import pads, rounded_up
from course_lib.models import pretrained
from course_lib.models.kernels import Affine

BATCH_SIZE, GPU_BATCH_SIZE = 16, 128


def cache_folder() -> Path:
    import platformdirs  # here, since `course check-gpu` runs without it

    return Path(os.environ.get("COURSE_CACHE") or platformdirs.user_cache_dir("routes-to-pistar"))


def positive_probability(sentences: Sequence[str]) -> list[float]:
    """P(positive) for each sentence. The scores are kept on disk, as they take a while."""
    key = hashlib.sha256(json.dumps([pretrained.SENTIMENT_MODEL, *sentences]).encode())
    path = cache_folder() / f"sentiment-{key.hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        kept = [float(score) for score in json.loads(path.read_text(encoding="utf-8"))]
        if len(kept) == len(sentences) and all(0 <= score <= 1 for score in kept):
            return kept
    scores = _classify(sentences)
    try:
        write_whole(path, json.dumps(scores))
    except InputError as error:
        print(f"{error} Set COURSE_CACHE to a writable folder to keep the scores.", file=sys.stderr)
    return scores


def _classify(sentences: Sequence[str]) -> list[float]:
    return Classifier(choose_device())(sentences)


def _load() -> tuple[Any, Any]:
    return pretrained.load(pretrained.SENTIMENT_MODEL, "AutoModelForSequenceClassification")


class Classifier:
    """P(positive) for each text, in float32. `load` is called when the model is first needed."""

    def __init__(self, device: torch.device, load: Callable[[], tuple[Any, Any]] = _load) -> None:
        self._device, self._load = device, load

    @cached_property
    def _model_and_tokenizer(self) -> tuple[Any, Any]:
        model, tokenizer = self._load()
        for path, layer in list(model.named_modules()):
            if isinstance(layer, torch.nn.Linear):
                model.set_submodule(path, Affine(layer.weight, layer.bias))
        return model.to(self._device), tokenizer

    @explaining_memory("the world's max_tokens")
    def __call__(self, texts: Sequence[str]) -> list[float]:
        distinct = sorted(dict.fromkeys(texts), key=len)  # so that a chunk needs little padding
        scores: dict[str, float] = {}
        size = GPU_BATCH_SIZE if pads(self._device) else BATCH_SIZE
        starts = range(0, len(distinct), size)
        for start in tqdm(starts, desc="Scoring sentences", leave=False, delay=5):
            chunk = distinct[start : start + size]
            scores.update(zip(chunk, self._scores(chunk), strict=True))
        return [scores[text] for text in texts]

    def _scores(self, texts: list[str]) -> list[float]:
        (model, tokenizer), device = self._model_and_tokenizer, self._device
        repeats = texts[-1:] * (rounded_up(len(texts), device) - len(texts))
        multiple = 8 if pads(device) else None
        encoded = tokenizer(
            texts + repeats, padding=True, truncation=True, pad_to_multiple_of=multiple
        )
        ids, mask = (
            torch.tensor(encoded[name], device=device) for name in ("input_ids", "attention_mask")
        )
        logits = model(ids, attention_mask=mask).logits.cpu().double()[: len(texts)]
        return logits.softmax(-1)[:, model.config.label2id["POSITIVE"]].tolist()
