import sys

import pytest
import torch

if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
    pytest.skip("needs Linux and AVX2", allow_module_level=True)

import tiny

from rlrollout.model.avx2.integer_product import integer_product, pack
from rlrollout.model.rounded_products import RoundedProducts

WIDE = {"hidden_size": 512, "intermediate_size": 256, "num_attention_heads": 8, "vocab_size": 320}


@pytest.fixture(autouse=True)
def as_without_avx512(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


def error(given, expected):
    return float((given - expected).norm() / expected.norm())


def layouts(rows, width):
    """Amid NaN, which would show if a kernel read past an edge."""
    for transposed, step in ((False, 1), (True, 1), (False, 2)):
        around = torch.full((width + 2, rows + 2) if transposed else (rows + 2, step * width + 2), torch.nan)
        yield (around.T if transposed else around)[1:-1, 1:-1:step].normal_()


@pytest.mark.parametrize(("columns", "width"), [(16, 1), (144, 7), (16, 8), (48, 66)])
def test_it_is_close_to_a_plain_product_at_every_edge_and_in_every_layout(threads, columns, width):
    for rows in (1, 5, 6, 8, 9, 40, 776):
        for inputs in layouts(rows, width):
            for weight in layouts(columns, width):
                expected, before = inputs @ weight.T, torch.randn(rows + 2, columns)
                assert error(integer_product(inputs, pack(weight)), expected) < 1e-3
                integer_product(inputs, pack(weight), (total := before.clone())[1:-1])
                assert error((total - before)[1:-1], expected) < 1e-3 and total[[0, -1]].equal(before[[0, -1]])


def test_no_rows_give_no_rows():
    assert integer_product(torch.zeros(1, 0, 8), pack(torch.ones(16, 8))).shape == (1, 0, 16)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("width", [8, 50_000])
def test_the_largest_possible_sums_do_not_overflow(size, width):
    rows = torch.stack([torch.ones(width), -torch.ones(width), torch.zeros(width), torch.zeros(width)]).repeat(4, 1)
    rows[2::4, 3] = -1
    for matrix in (rows * size, (rows * size).T.contiguous().T):
        expected = (matrix.double() @ matrix.double().T).float()
        torch.testing.assert_close(integer_product(matrix, pack(matrix)), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_or_column_and_no_other(threads, bad):
    for inputs, weight in zip(layouts(24, 64), layouts(32, 64), strict=True):
        expected = integer_product(inputs, pack(weight))
        inputs[3, 5] = weight[17, 0] = expected[3] = expected[:, 17] = bad
        given, sound = integer_product(inputs, pack(weight)), expected.isfinite()
        assert given.isfinite().equal(sound) and given[sound].equal(expected[sound])


def test_a_row_gives_the_same_alone_as_in_a_batch(threads):
    inputs, weight = torch.randn(50, 64), pack(torch.randn(32, 64))
    assert integer_product(inputs, weight).equal(torch.cat([integer_product(row[None], weight) for row in inputs]))


def test_operands_that_do_not_fit_are_refused():
    inputs, weight = torch.zeros(2, 8), torch.zeros(16, 8)
    for given in ((inputs.double(), pack(weight)), (inputs, pack(weight[:8])), (inputs.repeat(1, 2), pack(weight))):
        with pytest.raises(AssertionError):
            integer_product(*given)
    with pytest.raises(AssertionError):
        integer_product(inputs, pack(weight), torch.zeros(1, 16))


@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("qwen2", 16), ("gpt_neox", None), ("gemma2", 64)])
def test_a_wide_model_trains_much_closer_to_float32_than_bfloat16_does(tmp_path, kind, lora):
    folder, prompts = tiny.save_model(tmp_path, kind, **WIDE, initializer_range=0.03), tiny.branching_prompts()
    settings = ["learner.micro_batch_tokens=128", "learner.lr=1e-3", *([f"model.lora.rank={lora}"] if lora else [])]
    rounded, exact, coarse = learners = [
        tiny.make_learner(folder, f"model.dtype={name}", *settings, dtype=dtype)
        for name, dtype in (("auto", torch.float32), ("float32", torch.float32), ("bfloat16", torch.bfloat16))
    ]
    engine = tiny.make_engine(rounded, stop_ids=())
    groups = [tiny.make_group(prompts, tiny.sample(engine, prompts), range(len(prompts)))]
    for learner in learners:
        learner.backward(learner.pack(groups))
    ours, theirs = (error(tiny.gradient(each).float(), tiny.gradient(exact)) for each in (rounded, coarse))
    assert 1e-5 < ours < theirs / 4
    for version in (1, 2):  # the second time, on weights that the sampler has packed again
        assert rounded.train(groups)["logprob_gap"] < 1e-3
        engine.load_weights(rounded.network.trainable(), version)
        groups = [tiny.make_group(prompts, tiny.sample(engine, prompts), range(len(prompts)))]


def test_only_auto_rounds_and_only_a_wide_model(tmp_path, model_folder):
    wide = tiny.save_model(tmp_path, **WIDE)
    for folder, dtype, rounds in ((wide, "auto", True), (wide, "float32", False), (model_folder, "auto", False)):
        network = tiny.make_learner(folder, f"model.dtype={dtype}").network
        assert {isinstance(each.product, RoundedProducts) for each in (network, network.snapshot())} == {rounds}
