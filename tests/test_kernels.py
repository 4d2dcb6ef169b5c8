"""The GPU's kernels, run on a CPU by Triton's interpreter, which has to be chosen before they are imported."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = """
import sys, kernel_checks, tiny
from test_architectures import check_against_plain
from rlrollout.model import kernels
from rlrollout.sampler import engine

kernels.available = lambda device: True
engine.pair_attention.serves = lambda *_: False
engine.pack_linear_layers = lambda module, _: engine.join_linear_layers(module) or {}
if sys.argv[2] == "gemma2":
    kernel_checks.check_attention_to_many_keys("cpu"), kernel_checks.check_drawing("cpu")
check_against_plain(tiny.save_model(sys.argv[1], sys.argv[2]), "cpu")
print(*sorted(name.rpartition(".")[2] for name in sys.modules if name.startswith(kernels.__name__ + ".")))
"""


@pytest.mark.skipif(not find_spec("triton"), reason="this build of PyTorch comes without Triton")
@pytest.mark.parametrize(("kind", "used"), [("qwen3", "attention gate logits rotary"), ("gemma2", "attention logits")])
def test_logprobs_and_gradients_equal_a_plain_pass(tmp_path, kind, used):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path, kind],
        cwd=Path(__file__).parent,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == used


COMPILE = """
import torch, triton
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget
from rlrollout.model.kernels import attention, gate, logits, rotary

target = GPUTarget("cuda", 86, 32)
card = dict(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
triton.runtime.driver.set_active(SimpleNamespace(**card))
def compiler(kernel, grid):
    return lambda *given, **options: print(kernel.warmup(*given, grid=grid, **options).metadata.shared)
triton.JITFunction.__getitem__ = compiler

for dtype, width, rows in ((torch.bfloat16, 64, 56), (torch.bfloat16, 128, 1792), (torch.float32, 16, 16)):
    index, keys = torch.zeros(2048, dtype=torch.long), torch.zeros(9, width, dtype=dtype)
    mask = torch.zeros(1, 1, rows, 1024, dtype=dtype)
    attention.attend_in_place(torch.zeros(9, 7 * width, dtype=dtype), keys, keys, (index, index, mask), 0.1, None)
raw, column = torch.zeros(2, 4096, dtype=torch.bfloat16), torch.zeros(2, 1)
logits.logsumexp(raw, 30.0, 1.0), logits.gradient(raw, column, column, column.long(), None, 1.0)
logits.block_logsumexps(raw, 30.0, column, 128), gate.forward(raw, raw), gate.backward(raw, raw, raw)
rotary.Rotary.apply(*[raw.view(1, 2, 64, 64)] * 4)
"""


@pytest.mark.skipif(not find_spec("triton"), reason="this build of PyTorch comes without Triton")
def test_the_kernels_compile_for_a_consumer_card_and_fit_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sizes = list(map(int, result.stdout.split()))
    assert len(sizes) == 12 and max(sizes) <= 99 << 10
