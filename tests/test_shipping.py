import json
import shutil

import pytest

import rlrollout
from rlrollout.orchestrator.cluster import shipping


def test_workers_get_the_codes_neighbours_but_no_secret_run_or_optimiser(project, tmp_path_factory, model_folder):
    for name in ("lib/a.py", ".env", ".git/config", "runs/old/run.json", "runs/old/log", "venv/pyvenv.cfg", "big.bin"):
        (file := project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(11 << 20) if name == "big.bin" else b"")
    (adapter := tmp_path_factory.mktemp("adapter") / "optimizer.safetensors").touch()
    adapter.with_name("adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(model_folder)}))
    config = rlrollout.load_config(project.config, [f"model.name={adapter.parent}"])
    parcel = shipping.inputs_of(config, tmp_path_factory.mktemp("copies"))
    own = {str(file.relative_to(project.folder)) for file in parcel.files if file.is_relative_to(project.folder)}
    assert own == {"config.yaml", "tasks.jsonl", "reward.py", "lib/a.py"}
    assert adapter not in parcel.files and model_folder / "model.safetensors" in parcel.files

    root = tmp_path_factory.mktemp("elsewhere")
    for path, source in parcel.files.items():
        (copy := shipping.under(root, path)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    there = shipping.settle_in(config, root)
    assert there.env.reward[0].name == f"{root}{project.folder}/reward.py:score"
    assert shipping.adapter_base(there.model.name) == f"{root}{model_folder}"

    listed = config.replace("ray", files=[str(project.folder / "big.bin")])
    assert project.folder / "big.bin" in shipping.inputs_of(listed, tmp_path_factory.mktemp("copies")).files


def test_a_crowded_code_folder_is_refused(project, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(shipping, "_MOST_NEIGHBOURS", 2)
    with pytest.raises(rlrollout.InputError, match="a folder of its own"):
        shipping.inputs_of(rlrollout.load_config(project.config), tmp_path_factory.mktemp("copies"))
