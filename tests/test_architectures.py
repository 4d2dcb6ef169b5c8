"""Each supported architecture, through the sampler and the learner, against a plain forward pass."""

import pytest
import tiny
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rlrollout.learner.packing import PackedTree, Sample
from rlrollout.model import attention, layout, lean_layers, logprobs, pair_attention, path_attention, products
from rlrollout.model.source import SUPPORTED_TYPES


def check_against_plain(folder, device="cpu"):
    learner, plain, prompts = (
        tiny.make_learner(folder, device=device),
        tiny.plain_model(folder),
        tiny.branching_prompts(),
    )
    replies = tiny.sample(tiny.make_engine(learner, max_batch=6), prompts, tokens=12)
    expected = torch.cat([tiny.plain_logprobs(plain, p, reply.ids) for p, reply in zip(prompts, replies, strict=True)])
    sampled = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
    torch.testing.assert_close(sampled, expected.detach(), atol=1e-4, rtol=0)

    group = tiny.make_group(prompts, replies, range(len(prompts)))
    tree = PackedTree([Sample.of(episode) for episode in group.episodes], learner.network)
    packed = tree.logprobs(learner.network, 1.0).cpu()
    torch.testing.assert_close(packed, expected, atol=1e-4, rtol=0)
    assert tree.size < sum(map(len, prompts)) / 2

    weights = torch.randn(len(packed), generator=torch.Generator().manual_seed(0))
    (packed * weights).sum().backward()
    (expected * weights).sum().backward()
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(learner.optimizer.gradients()[name].cpu(), weight.grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", SUPPORTED_TYPES)
def test_logprobs_and_gradients_equal_one_at_a_time(kind, tmp_path):
    check_against_plain(tiny.save_model(tmp_path, kind))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2"])
def test_a_long_trunk_takes_plain_causal_attention_unless_the_model_is_unusual(kind, tmp_path, monkeypatch):
    real, rows = attention._attend_in_order, []
    monkeypatch.setattr(attention, "_attend_in_order", lambda *given: rows.append(len(given[0])) or real(*given))
    monkeypatch.setattr(layout, "_SHORTEST_TRUNK", 64)
    monkeypatch.setattr("rlrollout.sampler.engine._TILES_PER_PASS", 1)
    check_against_plain(tiny.save_model(tmp_path, kind))
    assert len(rows) == (4 if kind in ("llama", "gpt2") else 0)  # two layers, in the sampler and in the learner


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2"])
@pytest.mark.parametrize("fused", [False, True])
def test_tiles_with_the_fused_kernel_or_plain_products_give_the_same(kind, fused, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "prefers_fused_kernel", lambda query: fused)
    monkeypatch.setattr(pair_attention, "serves", lambda *_: False)
    check_against_plain(tiny.save_model(tmp_path, kind))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_the_sequences_that_flash_attention_is_given_are_right(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(path_attention, "serves", lambda *_: True)
    monkeypatch.setattr(path_attention, "flash", path_attention.plain)
    check_against_plain(tiny.save_model(tmp_path, kind))


def test_a_flash_kernel_is_trusted_only_if_it_agrees(monkeypatch, caplog):
    def without_window(*given):
        return path_attention.plain(*given[:-1], None)

    for kernel, trusted in ((path_attention.flash, False), (without_window, False), (path_attention.plain, True)):
        monkeypatch.setattr(path_attention, "flash", kernel)
        assert path_attention.flash_agrees.__wrapped__(torch.device("cpu")) == trusted
    assert "without FlashAttention" in caplog.text


@pytest.mark.skipif(not products.has_onednn(torch.float32), reason="needs an x86 processor")
@pytest.mark.parametrize("on_amd", [False, True])
def test_either_matrix_library_gives_the_same(model_folder, monkeypatch, on_amd):
    monkeypatch.setattr(products, "avoids_mkl", lambda: on_amd)
    check_against_plain(model_folder)


def test_recomputing_logits_gives_the_same(model_folder, monkeypatch):
    monkeypatch.setattr(logprobs, "_MOST_KEPT", 0)
    check_against_plain(model_folder)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_the_lean_rotary_is_the_one_that_runs(kind, tmp_path):
    learner = tiny.make_learner(tiny.save_model(tmp_path, kind))
    lean_layers._halves.cache_clear()
    tiny.sample(tiny.make_engine(learner), [[5, 6]], tokens=1)
    assert lean_layers._halves.cache_info().misses == 1


@pytest.mark.parametrize("recomputed", [False, True])
def test_attention_keeps_no_gathered_keys_and_in_a_recomputed_layer_nothing(model_folder, monkeypatch, recomputed):
    real, keys, outputs = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, [], []

    def watched(query, key, value, **options):
        results = real(query, key, value, **options)
        keys.append(StorageWeakRef(key.untyped_storage())), outputs.append(StorageWeakRef(results[0].untyped_storage()))
        return results

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", watched)
    network = tiny.make_learner(model_folder).network
    network.recompute_layers(recomputed)
    logprobs = PackedTree([Sample(list(range(3, 200)), [196], [0.0])], network).logprobs(network, 1.0)
    assert logprobs.requires_grad and all(key.expired() for key in keys)
    assert {output.expired() for output in outputs} == {recomputed}


def test_recomputing_attention_for_long_contexts_gives_the_same(model_folder, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_KEPT", 0)
    monkeypatch.setattr(attention, "prefers_fused_kernel", lambda query: False)
    check_against_plain(model_folder)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gpt_neox"])
@pytest.mark.parametrize("lora", ["null", "{rank:4}"])
def test_bfloat16_sampler_and_learner_stay_close(kind, lora, tmp_path):
    learner = tiny.make_learner(tiny.save_model(tmp_path, kind), f"model.lora={lora}", dtype=torch.bfloat16)
    prompts = tiny.branching_prompts()
    group = tiny.make_group(prompts, tiny.sample(tiny.make_engine(learner), prompts), range(len(prompts)))
    assert learner.train([group])["logprob_gap"] < 0.02
