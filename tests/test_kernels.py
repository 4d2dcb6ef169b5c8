"""The GPU's kernels, run on a CPU by Triton's interpreter, which has to be chosen before they are imported."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = """
import sys, tiny
from test_architectures import check_against_plain
from rlrollout.model import kernels

kernels.available = lambda device: True
check_against_plain(tiny.save_model(sys.argv[1], sys.argv[2]), "cpu")
print(*sorted(name.rpartition(".")[2] for name in sys.modules if name.startswith(kernels.__name__ + ".")))
"""


@pytest.mark.skipif(not find_spec("triton"), reason="this build of PyTorch comes without Triton")
@pytest.mark.parametrize(("kind", "used"), [("qwen3", "attention logits rotary"), ("gemma2", "attention logits")])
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
