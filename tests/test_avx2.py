import sys

import pytest
import torch

if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
    pytest.skip("needs Linux and AVX2", allow_module_level=True)

import tiny

from rlrollout.model.avx2 import attention, serves
from rlrollout.model.avx2.product import streamed_product


@pytest.mark.parametrize(("columns", "width"), [(1, 8), (2, 16), (100, 72), (192, 576)])
def test_it_equals_a_plain_product_at_every_edge(threads, columns, width):
    assert serves(torch.float32, width) and not serves(torch.float32, width + 4)
    weight = torch.randn(columns, width)
    for rows in (0, 1, 3, 4, 5, 17, 128, 129):
        inputs = torch.randn(1, rows, 2 * width)[..., 1::2]
        expected = (inputs.double() @ weight.double().T).float()
        torch.testing.assert_close(streamed_product(inputs, weight), expected, atol=2e-4, rtol=0)


def test_a_row_does_not_depend_on_the_others(threads):
    inputs, weight = torch.randn(9, 64), torch.randn(50, 64)
    inputs[3] = torch.nan
    outputs = streamed_product(inputs, weight)
    assert outputs.isnan().any(1).nonzero().tolist() == [[3]]
    assert torch.equal(outputs[8], streamed_product(inputs[8], weight))


@pytest.mark.parametrize("inputs", [torch.zeros(2, 16), torch.zeros(2, 8).bfloat16()])
def test_inputs_that_do_not_fit_are_refused(inputs):
    with pytest.raises(RuntimeError):
        streamed_product(inputs, torch.zeros(3, 8))


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(1, 1, 8), (9, 3, 64), (12, 1, 24), (2, 2, 256)])
def test_attention_equals_plain_products_and_reads_only_its_paths(threads, heads, key_heads, width):
    query, cache = torch.randn(3, heads, width), torch.randn(50, key_heads, width)
    cache[0] = torch.nan
    lengths, places = torch.tensor([1, 20, 7]), torch.arange(20)
    seen = places < lengths[:, None]
    paths = torch.randint(1, 50, (3, 20)) * seen
    gathered = cache.nan_to_num()[paths].repeat_interleave(heads // key_heads, 2).transpose(1, 2)
    attention.write_scores(query, cache, paths, lengths, scores := torch.full((3, heads, 20), -torch.inf))
    expected = (gathered @ query[..., None])[..., 0].masked_fill(~seen[:, None], -torch.inf)
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
    weights = scores.softmax(-1)
    mixed = attention.weighted_values(weights, cache, paths, lengths)
    torch.testing.assert_close(mixed, (weights[:, :, None] @ gathered)[:, :, 0])


def test_the_sampler_takes_these_kernels_unless_contexts_are_very_uneven(model_folder, monkeypatch):
    real, rows = attention.write_scores, []
    monkeypatch.setattr(attention, "write_scores", lambda *given: rows.append(len(given[0])) or real(*given))
    engine = tiny.make_engine(tiny.make_learner(model_folder), stop_ids=())
    tiny.sample(engine, [[5, 6, 7], [8, 9]], tokens=2)
    assert rows == [5, 5, 2, 2]
    tiny.sample(engine, [[4] * 400, *([number] for number in range(10, 40))], tokens=2)
    assert rows[4:] == [430, 430]
