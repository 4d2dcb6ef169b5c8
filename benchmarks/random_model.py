"""Saves random weights in the shape of a Qwen2.5 model, with a tokenizer in which each word is one token."""

import json
import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer
from workloads import WORDS

SHAPES = {"0.5B": (24, 896, 14, 2, 4864, 151936), "7B": (28, 3584, 28, 4, 18944, 152064)}

shape, folder = sys.argv[1:]
layers, width, heads, key_heads, inner, vocabulary = SHAPES[shape]
config = Qwen2Config(
    num_hidden_layers=layers,
    hidden_size=width,
    num_attention_heads=heads,
    num_key_value_heads=key_heads,
    intermediate_size=inner,
    vocab_size=vocabulary,
    tie_word_embeddings=shape == "0.5B",
    eos_token_id=0,
    pad_token_id=0,
)
with torch.device("cuda"):
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
core = Tokenizer(models.BPE())
core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
core.train_from_iterator([f"{word} {word}" for word in [*WORDS.split(), "Tell", "long"]] + [" a"], trainer)
trained = json.loads(core.to_str())["model"]
entries = trained["vocab"] | {f"word{number}": number for number in range(len(trained["vocab"]), vocabulary)}
Qwen2Tokenizer(entries, list(map(tuple, trained["merges"]))).save_pretrained(folder)
