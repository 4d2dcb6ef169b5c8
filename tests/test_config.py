import os
import subprocess
import sys

import pytest
import yaml

from rlrollout.config.loading import dump_config, load_config
from rlrollout.config.paths import experiments_folder


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("rolout.group_size=4", "Unknown key 'rolout'. Did you mean 'rollout'?"),
        ("rollout.group_sise=4", "Unknown key 'rollout.group_sise'. Did you mean 'rollout.group_size'?"),
        ("model.lora.rnak=4", "Unknown key 'model.lora.rnak'. Did you mean 'model.lora.rank'?"),
        ("learner.temperature=1", "Did you mean 'rollout.temperature'?"),
        ("learner.learning_rate=1e-5", "Did you mean 'learner.lr'?"),
        ("steps=5", "Did you mean 'run.steps'?"),
        ("env.reward=[{name:number,wieght:2}]", "'env.reward.0.wieght'. Did you mean 'env.reward.weight'?"),
        ("learner.loss=grop", "learner.loss: 'grop' is not a valid choice. Did you mean 'grpo'?"),
        ("env.kind=datset", "Did you mean 'dataset'?"),
        ("rollout.top_p=0.8", "biases the gradient"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("rollout.group_size=1", "rollout.group_size"),
        ("run.steps=true", "run.steps: this key does not take true or false"),
        ("run.steps=many", "run.steps: Input should be a valid integer"),
        ("learner.lr=nan", "learner.lr"),
        ("model.lora=16", "such as model.lora.rank="),
        ("rollout.sync_interval=3", "raise max_staleness to 2"),
        ("run.steps", "Write it as key=value"),
        ("run.steps=${run.nothing}", "run.nothing"),
        ("learner=dapoo", "Did you mean 'dapo'?"),
        ("env.path=task.jsonl", "tasks.jsonl'?"),
        ("env.reward=rewards.py:score", "reward.py'?"),
        ("env.reward=reward.py:scor", "Did you mean 'score'?"),
        ("env.reward=exact", "Did you mean 'exact_match'?"),
        ("env.reward=regex", "args: {pattern"),
        ("env.reward={name:number,args:{tolerence:1}}", "Did you mean 'tolerance'?"),
        ("env.success_reward=scor", "Did you mean 'score'?"),
        ("model.name=./nowhere", "does not exist"),
        ("model.name=.", "no config.json"),
        ("run.dir=.", "neither a run nor an empty folder"),
    ],
)
@pytest.mark.parametrize("mode", [[], ["--dry-run"]])
def test_a_mistake_exits_2_and_is_named(cli, project, override, expected, mode):
    result = cli("train", "config.yaml", override, *mode)
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected in result.stderr
    assert not (project.folder / "runs").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"model: {name: x}\nenv:\n  path: a\n   reward: b\n", "line 4"),
        (b"model: {name: x}\nmodel: {name: y}\n", "duplicate key model"),
        (b"", "'model.name' is required"),
        (b"- 1\n", "holds a list"),
        ("model: {name: x}".encode("utf-16"), "UTF-8"),
        (b"defaults: [quickstar]\n", "Did you mean 'quickstart'?"),
        (b"a: " + b"[" * 3000 + b"]" * 3000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_broken_file_exits_2(cli, project, text, expected):
    project.config.write_bytes(text)
    result = cli("train", "config.yaml")
    assert result.exit_code == 2 and expected in result.stderr


def test_an_unknown_config_gets_the_nearest_name(cli, project):
    assert "Did you mean 'quickstart'?" in cli("train", "quikstart").stderr
    assert "config.yaml'?" in cli("train", "confg.yaml").stderr


@pytest.mark.parametrize("arguments", [["--help"], ["train", "config.yaml", "env.reward=reward.py:nothing"]])
def test_help_and_mistakes_import_no_tensor_library(project, executable, arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", executable, *arguments], capture_output=True, text=True
    )
    assert "typer" in result.stderr and " torch" not in result.stderr and "Traceback" not in result.stderr


def test_an_unsupported_architecture_is_refused_by_name(cli, project):
    (project.folder / "other").mkdir()
    (project.folder / "other" / "config.json").write_text('{"model_type": "mamba"}')
    result = cli("train", "config.yaml", "model.name=other")
    assert result.exit_code == 2 and "'mamba', which is not supported" in result.stderr


def test_exponents_are_numbers_everywhere(project):
    project.config.write_text(
        "model: {name: a/b}\nlearner: {lr: 1e-5}\nenv: {path: t.csv, reward: {name: 'r.py:f', args: {scale: 1e-5}}}"
    )
    config = load_config(project.config, ["learner.kl_coef=1e-5", "model.template_args.x=1e-5"])
    values = [
        config.learner.lr,
        config.env.reward[0].args["scale"],
        config.learner.kl_coef,
        config.model.template_args["x"],
    ]
    assert values == [1e-5] * 4


def test_a_path_is_relative_to_whatever_set_it(tmp_path, monkeypatch):
    (tmp_path / "configs" / "env").mkdir(parents=True)
    (tmp_path / "configs" / "env" / "mine.yaml").write_text("path: t.csv\nreward: [number, 'r.py:f']\n")
    main = tmp_path / "configs" / "main.yml"
    main.write_text("defaults: [quickstart, {env: mine}]\nrun: {dir: out}\nenv: {eval_path: e.csv}\n")
    monkeypatch.chdir(tmp_path)
    config = load_config(main)
    assert config.env.path == str(tmp_path / "configs/env/t.csv")
    assert config.env.reward[1].name == f"{tmp_path}/configs/env/r.py:f"
    assert (config.env.eval_path, config.run.dir) == (str(tmp_path / "configs/e.csv"), str(tmp_path / "out"))
    assert load_config(main, ["env.path=é, (x).csv"]).env.path == str(tmp_path / "é, (x).csv")
    main.write_text("defaults: [quickstart]\nrun: {steps: 7}\n")
    assert load_config(main).env == load_config("quickstart").env and load_config(main).run.steps == 7


def test_groups_overrides_and_interpolation():
    overrides = [
        "model=smollm2-360m",
        "learner=dapo",
        "model.lora.rank=4",
        "eval.samples=${rollout.group_size}",
        "~run.steps",
    ]
    config = load_config("quickstart", overrides)
    assert config.model.name.endswith("360M-Instruct") and config.learner.loss == "dapo"
    assert (config.model.lora.rank, config.eval.samples, config.run.steps) == (4, 8, 100)


def test_a_file_from_windows_gives_the_same_config(project):
    clean = load_config(project.config)
    project.config.write_bytes(project.config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(project.config) == clean


def test_a_resolved_config_loads_back_unchanged(project):
    config = load_config("quickstart", [r"env.system='Keep \${this} and 1e-5'", "model.lora={rank:2}"])
    assert config.env.system == "Keep ${this} and 1e-5"
    project.config.write_text(dump_config(config))
    assert load_config(project.config) == config
    assert str(experiments_folder()) not in project.config.read_text()


@pytest.mark.parametrize("file", sorted(experiments_folder().glob("*.yaml")), ids=lambda file: file.stem)
def test_a_dry_run_prints_each_shipped_experiment_and_writes_nothing(cli, tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    result = cli("train", file.stem, "run.seed=5", "--dry-run")
    assert result.exit_code == 0 and yaml.safe_load(result.stdout)["run"]["seed"] == 5
    assert list(tmp_path.iterdir()) == []


GROUP_FILES = [
    file for file in sorted(experiments_folder().glob("*/*.yaml")) if file.parent.name not in ("aws-tasks", "data")
]


@pytest.mark.parametrize("file", GROUP_FILES, ids=lambda file: file.stem)
def test_each_shipped_group_applies(file):
    section = getattr(load_config("quickstart", [f"{file.parent.name}={file.stem}"]), file.parent.name)
    assert section.model_dump().items() >= yaml.safe_load(file.read_text()).items()


def test_text_that_the_terminal_cannot_show_is_escaped(project, executable):
    command = [executable, "train", "config.yaml", "--dry-run", "env.system='Zoë'"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and rb"Zo\xeb" in result.stdout
