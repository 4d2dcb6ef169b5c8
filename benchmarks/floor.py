"""Prints the seconds that a step's matrix products take alone, at the speed that this device reaches on its shapes."""

import json
import sys
import time

import torch
from transformers import AutoConfig

from rlrollout.config.schema import ModelConfig
from rlrollout.model.allocator import reuse_freed_memory
from rlrollout.model.device import choose_dtype
from rlrollout.model.products import choose_products

reuse_freed_memory()
name, device, packed, replies, decode_rows, lora = json.loads(sys.argv[1])
config = AutoConfig.from_pretrained(name)
width, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
body = layers * width * (2 * width + 2 * width * config.num_key_value_heads // config.num_attention_heads + 3 * inner)
head, dtype = width * config.vocab_size, choose_dtype(ModelConfig(name=name), torch.device(device))
product = choose_products(torch.empty(0, width, device=device, dtype=dtype), may_round=True)


def flops(rows):
    """The best of some rounds: a floor must not rise with the machine's noise."""
    inputs, weight = (torch.randn(count, width, device=device, dtype=dtype) for count in (rows, inner))
    times = []
    for _ in range(15):
        began = time.perf_counter()
        for _ in range(30):
            outputs = product(inputs, weight)
        float(outputs[0, 0])
        times.append(time.perf_counter() - began)
    return 30 * 2 * rows * width * inner / min(times)


wide, passes = flops(640 if device == "cpu" else 8192), 2 if lora else 3
learning = 2 * passes * (packed * body + replies * head) / wide
sampling = 2 * max(0, packed - replies) * body / wide + 2 * replies * (body + head) / flops(decode_rows)
print(learning + sampling)
