"""The course's two GPT-2 worlds, counted and free. Both are rewarded for positive sentiment."""

from collections.abc import Sequence

from course_lib.core import CountedWorld, World
from course_lib.core.settings import check_count
from course_lib.hardware import budget
from course_lib.hardware.devices import choose_device, has_bfloat16
from course_lib.hardware.memory import explaining_memory
from course_lib.models import pretrained
from course_lib.models.causal import new_network
from course_lib.models.language import Language
from course_lib.models.network import TrainedBlocks
from course_lib.models.sentiment import Classifier, positive_probability
from course_lib.worlds.free_text import FreeWorld, free_defaults
from course_lib.worlds.grammar import GrammarWorld

PROMPTS = ("The movie was", "The food was", "Her new book is", "I thought the show was")
SLOTS = (
    ("very", "not", "quite", "too", "rather"),
    ("good", "bad", "funny", "slow", "boring", "sweet"),
    ("and", "but", "yet"),
    ("beautiful", "dull", "fun", "sad", "cheap", "strange"),
)
FREE_PROMPTS = (
    "The movie was",
    "Her new book is",
    "I thought the show was",
    "The food at this place is",
)
LAPTOP_BLOCKS = 1


def gpt2_world(*, trained_blocks: int = 1) -> CountedWorld:
    """distilgpt2 with 540 responses a prompt, rewarded for positive sentiment.

    The first call downloads two models. A policy trains the last `trained_blocks` of the six.
    """
    model, tokenizer = pretrained.load(pretrained.LANGUAGE_MODEL, "AutoModelForCausalLM")
    with explaining_memory("the memory that other work holds"):
        network = new_network(model, check_count("trained_blocks", trained_blocks))
    return GrammarWorld(network, tokenizer, PROMPTS, SLOTS, positive_probability)


def free_gpt2_world(
    *,
    prompts: Sequence[str] = FREE_PROMPTS,
    max_tokens: int = 16,
    one_sentence: bool = True,
    trained_blocks: TrainedBlocks | None = None,
) -> World:
    """GPT-2 continuing each prompt as it likes, rewarded for positive sentiment.

    A response ends at GPT-2's end token, after `max_tokens`, or, with `one_sentence`, at a token
    that holds . ! ? or a line break. Its text follows the prompt as it stands, so it usually
    starts with a space.

    The gpu budget trains all of GPT-2 small, in mixed precision where the device has bfloat16.
    The others train the last block of distilgpt2. `trained_blocks` is a number, or "all".
    """
    plan, device = budget(), choose_device()
    on_gpu = plan.name == "gpu"
    name = pretrained.LARGER_MODEL if on_gpu else pretrained.LANGUAGE_MODEL
    if trained_blocks is None:
        trained_blocks = "all" if on_gpu else LAPTOP_BLOCKS
    model, tokenizer = pretrained.load(name, "AutoModelForCausalLM")
    with explaining_memory("the budget"):
        network = new_network(model, trained_blocks, mixed=on_gpu and has_bfloat16(device))
    language = Language(tokenizer, model.config, max_tokens, one_sentence)
    return FreeWorld(language, network, prompts, Classifier(device), free_defaults(trained_blocks))
