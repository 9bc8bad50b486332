"""Randomly initialised models in folders, with a tokenizer that marks spaces as Llama's does."""

import torch

ARCHITECTURES = ("gpt2", "llama", "gpt_neox", "opt", "gemma3")
WORDS = ("</s>", "<s>", "▁a", "▁b", "▁c", "▁")


def saved_model(kind, folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer, words.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="</s>", bos_token="<s>"
    )
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 32,
    }
    more = (
        {"ffn_dim": 32, "init_std": 0.2}
        if kind == "opt"
        else {"intermediate_size": 32, "initializer_range": 0.2}
    )
    tokens = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    settings = {"vocab_size": len(WORDS), **sizes, **more, **tokens}
    if kind == "gemma3":  # multimodal: its vision tower comes first, and is as deep as its text's
        attention = {"head_dim": 8, "num_key_value_heads": 1, "sliding_window": 3}
        layers = {"layer_types": ["sliding_attention", "full_attention"]}
        settings = {
            "text_config": settings | attention | layers,
            "vision_config": sizes | {"intermediate_size": 8, "image_size": 8, "patch_size": 4},
            "mm_tokens_per_image": 4,
            "initializer_range": 0.2,
        }
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def loaded(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder
    ).eval(), transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def text_logp(model, tokenizer, prompt, response):
    start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + response)
    logp = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return sum(logp[place - 1, ids[place]].item() for place in range(start, len(ids)))
