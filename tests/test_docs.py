"""The docs' examples run, with a tiny model in place of the real one."""

import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

import rlrollout
from rlrollout.config.section import Section

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
KEYS = runpy.run_path(ROOT / "docs" / "write_keys.py")


def blocks(language, pages=PAGES):
    found = ((page, re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in pages)
    return [pytest.param(text, id=f"{page.stem}-{n}") for page, texts in found for n, text in enumerate(texts)]


@pytest.fixture
def tiny_everywhere(model_folder, monkeypatch):
    """Every language model's run is tiny and short, and its reward is one that it can learn from."""
    from rlrollout.config import loading

    real = loading.validate

    def validate(values):
        if values["env"].get("kind") != "gymnasium":
            values["model"]["name"] = str(model_folder)
            values["run"]["steps"] = 2
            values["rollout"] |= {"max_new_tokens": 8, "groups_per_step": 2}
            values["eval"]["tasks"] = 4
            values["env"] |= {"reward": "similarity"}
        values["ray"] = {}
        return real(values)

    monkeypatch.setattr(loading, "validate", validate)


def test_the_tables_of_keys_are_current_and_whole():
    assert [page.name for page in PAGES if KEYS["filled"](page.read_text()) != page.read_text()] == []
    listed = {match[2] for page in PAGES for match in KEYS["TABLE"].finditer(page.read_text())}
    for name, section in KEYS["SECTIONS"].items():
        if isinstance(section, type) and issubclass(section, Section) and name != "Config":
            new = section.model_fields.keys() - getattr(section.__base__, "model_fields", {}).keys()
            assert not new or (name in listed and new <= KEYS["descriptions"](section).keys()), name


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text()
            headings = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"#+ (.*)", text)]
            assert not anchor or anchor in headings, (page.name, file, anchor)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_yaml_example_is_a_valid_config_or_task_file(text, tmp_path):
    values = yaml.safe_load(text)
    if isinstance(values, list):
        from rlrollout.envs.aws.templates import load_templates

        (tmp_path / "tasks.yaml").write_text(text)
        assert load_templates([f"{ROOT}/experiments/aws-tasks", str(tmp_path / "tasks.yaml")])
        return
    env = values.setdefault("env", {})
    if not env.keys() & {"kind", "target", "url"}:
        env["path"] = "tasks.jsonl"
    assert rlrollout.load_config(values, needs_model=False)


@pytest.mark.parametrize("text", blocks("python", [ROOT / "docs" / "python.md", ROOT / "docs" / "sampling.md"]))
def test_a_python_example_runs(text, project, tiny_everywhere, capsys):
    exec(text, {"rlrollout": rlrollout})
    assert capsys.readouterr().out


def test_the_readmes_commands_run_from_an_empty_folder(cli, tmp_path, monkeypatch, tiny_everywhere):
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^rlrollout (.*)", PAGES[0].read_text(), re.M)]
    codes = {}
    for words in commands:
        named = [str(next(Path("runs").iterdir())) if "<time>" in word else word for word in words]
        codes[words[0]] = cli(*named).exit_code
    assert codes == {
        "init": 0,
        "check": 0,
        "train": 0,
        "eval": 3,
        "report": 0,
        "export": 0,
    }  # it is too tiny for the gate


def test_the_script_for_ci_trains_and_gates(cli, project, executable):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "ci.md").read_text(), re.DOTALL)
    Path("gate.sh").write_text(script)
    project.reward("""
    import random
    def score(completions, trainer_state):
        return [trainer_state.global_step / 3 + random.random() / 9 for _ in completions]
    """)
    path = f"{Path(executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["sh", "gate.sh", "config.yaml", "new", "config.yaml", "0.9"], env=os.environ | {"PATH": path}, check=True
    )
    assert '"success_rate": 1.0' in Path("new/gate.json").read_text() and Path("new/report.html").exists()


def test_a_drop_below_the_baseline_misses_the_gate(cli, project):
    project.reward("def score(completion_ids): return [float(ids[0] < 100) for ids in completion_ids]")
    rlrollout.train(project.config, ["run.steps=25", "learner.lr=0.01", "rollout.max_fruitless_groups=16"])
    assert cli("eval", project.run, "--against", "config.yaml", "--max-drop", 0).exit_code == 0
    assert cli("eval", "config.yaml", "--against", project.run, "--max-drop", 0.02).exit_code == 3
