"""A small Llama with random weights, saved by transformers. `python random_model.py FOLDER`."""

import sys

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('a user speaks first') }}"
    "{% endif %}{{ bos_token }}{% for message in messages %}\n"
    "[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TEXT = "the kiln fires the clay, and an ember keeps its heat when the other fires have gone out"


def save_random_model(folder, shard="1GB", **changes):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], 320, 1, show_progress=False, special_tokens=["<s>", "</s>"])
    bpe.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 96,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))
    # With the usual small weights attention is flat, and a mistake in it would change no token.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    save_random_model(sys.argv[1])
