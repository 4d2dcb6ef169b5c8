import sys

import pytest
import torch

if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
    pytest.skip("needs Linux and AVX2", allow_module_level=True)

from rlrollout.sampler.streamed_product import serves, streamed_product


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("columns", "width"), [(1, 8), (2, 16), (100, 72), (192, 576)])
def test_it_equals_a_plain_product_at_every_edge(threads, columns, width):
    assert serves(width) and not serves(width + 4)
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
