"""What only a GPU can show. `make test-gpu` runs these."""

import json

import kernel_checks
import pytest
import test_stems
import tiny
import torch
from test_architectures import check_against_plain

from rlrollout.errors import RunError
from rlrollout.model.path_attention import PathLayout
from rlrollout.model.source import SUPPORTED_TYPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("kind", SUPPORTED_TYPES)
def test_logprobs_and_gradients_equal_a_plain_pass_on_the_cpu(kind, tmp_path, caplog):
    check_against_plain(tiny.save_model(tmp_path, kind), "cuda")
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("check", [kernel_checks.check_attention_to_many_keys, kernel_checks.check_drawing])
def test_a_kernel_equals_the_plain_version(check):
    check("cuda")


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gemma2", "qwen2", "qwen3"])
@pytest.mark.parametrize("lora", ["null", "{rank:4}", "{rank:4,targets:[v_proj]}"])
def test_recorded_graphs_follow_new_weights_in_bfloat16(kind, lora, tmp_path):
    lora = lora.replace("v_proj", "c_attn") if kind == "gpt2" else lora
    folder, prompts = tiny.save_model(tmp_path, kind), tiny.branching_prompts()
    learner = tiny.make_learner(folder, f"model.lora={lora}", "learner.lr=0.02", dtype=torch.bfloat16, device="cuda")
    engine = tiny.make_engine(learner)
    for _ in range(3):
        group = tiny.make_group(prompts, tiny.sample(engine, prompts, tokens=20), range(len(prompts)))
        assert learner.train([group])["logprob_gap"] < 0.03
        assert learner.gap(group.episodes[-2]) > 0.05
        engine.load_weights(learner.network.trainable(), learner.version)
    assert engine.graphs.working and len(engine.graphs)


@pytest.mark.parametrize("kind", sorted(set(SUPPORTED_TYPES) - {"gemma2"}))
def test_flash_attention_gives_the_gradient_of_float32_tiles(kind, tmp_path):
    folder, prompts = tiny.save_model(tmp_path, kind), tiny.branching_prompts()
    exact, rough = (tiny.make_learner(folder, dtype=dtype, device="cuda") for dtype in (torch.float32, torch.bfloat16))
    group = tiny.make_group(prompts, tiny.sample(tiny.make_engine(exact), prompts, tokens=40), range(len(prompts)))
    for learner in (exact, rough):
        learner.backward(batches := learner.pack([group]))
    assert isinstance(batches[0].tree._layout, PathLayout)
    assert (tiny.gradient(rough) - tiny.gradient(exact)).norm() < 0.05 * tiny.gradient(exact).norm()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_a_stem_gives_the_gradient_of_one_pass(model_folder, recompute, dtype, tolerance):
    groups, setting = test_stems.groups(), f"learner.recompute={recompute}"
    test_stems.check_against_one_pass(model_folder, groups, setting, device="cuda", dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("lora", ["null", "{rank:8}"])
def test_a_run_learns_resumes_and_is_exported(project, cli, lora):
    settings = ["model.device=cuda", "model.dtype=auto", f"model.lora={lora}", "learner.lr=0.01"]
    if lora != "null":  # the output layer is frozen, and a narrow one cannot favour any token by much
        settings.append(f"model.name={tiny.save_model(project.folder / 'wide', hidden_size=128)}")
    assert cli("train", project.config, *settings, "run.steps=15").exit_code == 0
    assert cli("train", project.config, *settings, "run.steps=30", "--resume").exit_code == 0
    rewards = [step["reward_mean"] for step in project.lines("metrics.jsonl")]
    assert len(rewards) == 30 and sum(rewards[-5:]) > sum(rewards[:5]) + 0.5
    project.assert_counts_add_up()
    assert json.loads(cli("eval", project.run, "--json").stdout)["failed"] == 0
    assert cli("export", project.run, "out").exit_code == 0
    assert tiny.plain_model("out").num_parameters() > 0


@pytest.mark.parametrize("top_k", [0, 20])
def test_a_proxy_serves_and_distils(project, caplog, top_k):
    pytest.importorskip("openai")
    from proxying import serving, wait_for

    with serving(project, "model.device=cuda", "env.method=combine", f"distill.top_k={top_k}") as proxy:
        for said in ("good", "bad"):
            proxy.converse(said, said, temperature=0.7, top_p=0.8, logprobs=True, top_logprobs=2)
        wait_for(lambda: proxy.status()["step"])
    (step,) = project.lines("metrics.jsonl")
    assert step["logprob_gap"] < 1e-3 and step["tokens_taught"] and "without CUDA graphs" not in caplog.text


@pytest.fixture
def limit_memory():
    def limit(spare_megabytes):
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (spare_megabytes << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory_shrinks_the_pass_and_then_names_settings(tmp_path, limit_memory, caplog):
    folder = tiny.save_model(tmp_path, intermediate_size=16384)
    prompts = [[3 + number] * 200 for number in range(32)]
    roomy, cramped = (tiny.make_learner(folder, device="cuda") for _ in range(2))
    group = tiny.make_group(prompts, tiny.sample(tiny.make_engine(roomy), prompts), range(32))
    expected = roomy.train([group])
    limit_memory(400)
    assert cramped.train([group])["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    assert "learner.micro_batch_tokens is now" in caplog.text
    long = [[7] * 1000, [8] * 1000]
    group = tiny.make_group(long, tiny.sample(tiny.make_engine(roomy), [[7], [8]]), range(2))
    limit_memory(20)
    with pytest.raises(RunError, match=r"Out of memory on one episode.*model\.lora"):
        cramped.train([group])
