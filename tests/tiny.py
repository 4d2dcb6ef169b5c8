"""Tiny random models, and plain versions of what the product computes quickly."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlrollout.config.loading import load_config
from rlrollout.config.schema import SamplerConfig
from rlrollout.learner.learner import Learner
from rlrollout.sampler.engine import Engine
from rlrollout.sampler.scheduler import Sequence
from rlrollout.types import Episode, Group, Request, Task, Turn

START, END, OTHER_END = 0, 1, 2
VOCABULARY = 300
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **_WINDOWED},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 6},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **_WINDOWED},
    "gemma3_text": {"head_dim": 8, **_WINDOWED},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "olmo2": {},
    "phi3": {"sliding_window": 6},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def make_tokenizer(template=TEMPLATE):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|start|>", "<|end|>", "<|other|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(
        ["user", "assistant", "system", "the answer is cat and the number or another question"], trainer
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def save_model(folder, kind="llama", template=TEMPLATE, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "tie_word_embeddings": kind != "mistral",
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    if kind != "gpt2":
        settings["intermediate_size"] = 64
    if kind not in ("gpt2", "gpt_neox"):
        settings["num_key_value_heads"] = 2
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings | ARCHITECTURES[kind] | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def branching_prompts():
    generator = random.Random(0)
    system, first, second, apart = ([generator.randrange(3, 300) for _ in range(n)] for n in (70, 9, 80, 5))
    return [system + first] * 3 + [system + second] * 2 + [system, system[:30], apart, apart[:1]]


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_logprobs(model, prompt, reply, temperature=1.0):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, torch.tensor(reply)[:, None])[:, 0]


def make_learner(folder, *overrides, dtype=torch.float32, device="cpu"):
    config = load_config({"model": {"name": str(folder)}, "env": {"path": "unused.jsonl"}}, overrides)
    return Learner(config, torch.device(device), dtype)


def make_engine(learner, stop_ids=(END,), **settings):
    return Engine(learner.network.snapshot(), SamplerConfig(**settings), frozenset(stop_ids), learner.version)


def submit(engine, prompts, tokens=8, temperature=1.0):
    sequences = [Sequence(Request(prompt, tokens, temperature, (index,))) for index, prompt in enumerate(prompts)]
    engine.scheduler.waiting.extend(sequences)
    return [sequence.completion for sequence in sequences]


def drain(engine):
    while engine.scheduler.waiting or engine.scheduler.running:
        engine.step()


def sample(engine, prompts, **settings):
    completions = submit(engine, prompts, **settings)
    drain(engine)
    return completions


def make_group(prompts, completions, rewards, group_id=0):
    episodes = [
        Episode("task", group_id, member, [Turn("", "", prompt, reply.ids, reply.logprobs, reply.versions)], reward)
        for member, (prompt, reply, reward) in enumerate(zip(prompts, completions, rewards, strict=True))
    ]
    return Group(group_id, Task("task", "prompt"), episodes)


def gradient(learner):
    return torch.cat([learner.optimizer.gradients()[name].flatten() for name in learner.optimizer.masters])


def flat_weights(learner):
    return torch.cat([master.flatten() for master in learner.optimizer.masters.values()])


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_episodes(run):
    return [episode for file in sorted((run / "episodes").glob("*.jsonl")) for episode in read_lines(file)]
