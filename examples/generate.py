"""Generate with pretrained models through `poptorch`, beside transformers' own `generate`.

Usage: python examples/generate.py [gpt2] [smollm] [t5] [whisper]
"""

import statistics
import sys
import time

import torch
import transformers

import abele
import poptorch

TOKENS = 64


def gpt2():
    name = "openai-community/gpt2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)("A compiler is a program that", return_tensors="pt")
    return transformers.AutoModelForCausalLM.from_pretrained(name), {**inputs, "pad_token_id": 0}


def smollm():
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "What does a compiler do?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), dict(inputs)


def t5():
    name, text = "google-t5/t5-small", "translate English to German: The house by the river is small, but it is warm."
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), dict(inputs)


def whisper():
    """The sound is a rising tone, so the words mean nothing."""
    name, seconds = "openai/whisper-tiny", torch.arange(48000) / 16000
    sound = torch.sin(2000 * seconds**2).numpy()
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), {**inputs, "language": "en"}


MAKERS = {"gpt2": gpt2, "smollm": smollm, "t5": t5, "whisper": whisper}


def run(generate, inputs, **how):
    torch.manual_seed(0)
    start = time.perf_counter()
    tokens = generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, **how)
    return tokens, TOKENS / (time.perf_counter() - start)


def main():
    transformers.logging.set_verbosity_error()
    for name in sys.argv[1:] or MAKERS:
        model, inputs = MAKERS[name]()
        compiled = abele.configure(poptorch.inferenceModel(model), backend="native")
        both = compiled.generate, model.generate
        rates = [[run(generate, inputs)[1] for generate in both] for _ in range(4)][1:]
        ours, theirs = map(statistics.median, zip(*rates, strict=True))
        print(f"{name}: {ours:.0f} tokens a second, and {theirs:.0f} in eager PyTorch")
        for kind, how in {"greedy": {}, "sampled": {"do_sample": True}, "3 beams": {"num_beams": 3}}.items():
            is_same = torch.equal(*(run(generate, inputs, **how)[0] for generate in both))
            print(f"  {kind}: {'the same tokens' if is_same else 'other tokens'}")


if __name__ == "__main__":
    main()
