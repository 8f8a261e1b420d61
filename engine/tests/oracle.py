"""transformers' greedy float32 answers. `python oracle.py MODEL MAX_TOKENS PROMPTS_AS_JSON`."""

import json
import sys

import torch
import transformers


def answers(model, prompts, max_tokens, device="cpu"):
    """A prompt is a text, or a list of messages."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    llama = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    found = []
    for prompt in prompts:
        if isinstance(prompt, str):
            encoded = tokenizer(prompt)
        else:
            encoded = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        ids = torch.tensor([encoded["input_ids"]], device=device)
        whole = llama.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
        )
        tokens = whole[0, ids.shape[1] :].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        found.append({"prompt_tokens": ids.shape[1], "token_ids": tokens, "text": text})
    return found


if __name__ == "__main__":
    print(json.dumps(answers(sys.argv[1], json.loads(sys.argv[3]), int(sys.argv[2]))))
