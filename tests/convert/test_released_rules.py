"""Rules files that were written for version 0.1.0. released/ has two of its own, from before architectures."""

import json
from pathlib import Path

import pytest

from convert.tiny import saved, tiny
from support.mounts import contents

FAMILIES = """
    as-deepspeed as-llama as-megatron bloom deepspeed-files deepspeed-inference deepspeed-pipeline deepspeed
    glm-130b glm gpt-neox-names gpt-neox-sequential gpt-neox hf-bloom hf-files hf-fused hf-gpt-neox hf-gpt2 hf-llama
    llama map-args map-legacy map-llama map-mcore map-neox map-pipeline map-torch-dist megatron-deepspeed-args
    megatron-deepspeed-layers megatron-deepspeed-nested megatron-deepspeed megatron-files megatron-legacy
    megatron-names megatron modelscope-gpt-dense modelscope-gpt-moe modelscope-gpt3 modelscope-mglm modelscope-plug
    modelscope neutral sat
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tiny("llama", vocab_size=96), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("base", FAMILIES.split())
def test_every_built_in_family_can_still_be_extended(ckptfs, llama, tmp_path, base):
    (tmp_path / "mine.json").write_text(json.dumps({"family": "mine", "extends": base, "detect": False}))
    report = json.loads(ckptfs.run("inspect", "--json", llama, *ckptfs.options(rules=tmp_path / "mine.json")).stdout)
    assert (report["refusal"], report["checkpoints"][0]["family"]) == (None, "hf-llama")


@pytest.mark.parametrize(
    ("family", "model_type"), [("hf-llama", "mistral"), ("hf-llama", "qwen2"), ("hf-gpt2", "gpt2")]
)
@pytest.mark.parametrize("view", [{"mp": 2}, {"as": "megatron", "mp": 2}, {"as": "hf"}], ids=str)
def test_a_copy_of_a_built_in_family_gives_the_same_bytes(ckptfs, tmp_path, family, model_type, view):
    rules = json.loads((Path(__file__).parent / "released" / f"{family}.json").read_text())
    (tmp_path / "mine.json").write_text(json.dumps(rules | {"family": "mine"}))
    source = saved(tiny(model_type, vocab_size=96), tmp_path / "src")
    with ckptfs.mount(source, rules=tmp_path / "mine.json", **view) as mount:
        assert "is a mine checkpoint" in mount.log_path.read_text()
        assert contents(mount.path) == contents(ckptfs.export(source, **view))


def test_a_users_helper_fact_is_not_taken_for_a_built_in_one(ckptfs, tmp_path):
    source = ckptfs.export(saved(tiny("llama"), tmp_path / "src"), **{"as": "llama"})
    rules = {"facts": {"params": "count('*')"}, "limits": [{"that": "params > 0", "else": "it is empty"}]}
    (tmp_path / "mine.json").write_text(json.dumps(rules))
    view = ckptfs.export(source, rules=tmp_path / "mine.json", **{"as": "hf"})
    assert contents(view) == contents(ckptfs.export(source, **{"as": "hf"}))


def test_new_helper_facts_cannot_collide_with_a_users():
    """released/facts.txt lists the names that 0.1.0 defined, and the later ones that docs/rules.md offers to users."""
    defined = set()
    for path in (Path(__file__).parents[2] / "reshard/rules").glob("*/*.json"):
        rules = json.loads(path.read_text())
        for section in rules, rules.get("hf", {}), rules.get("megatron", {}):
            defined |= {name for name in section.get("facts", {}) if not name.startswith("$")}
    assert defined == set((Path(__file__).parent / "released/facts.txt").read_text().split())


@pytest.mark.parametrize("bases", [["hf-gpt2", "hf-llama"], ["hf-llama", "hf-gpt2"]], ids="+".join)
def test_a_family_inherits_from_each_of_its_bases(ckptfs, llama, tmp_path, bases):
    (tmp_path / "mine.json").write_text(json.dumps({"family": "mine", "extends": bases}))
    view = ckptfs.export(llama, rules=tmp_path / "mine.json", mp=2, kv_heads=2)
    assert contents(view) == contents(ckptfs.export(llama, mp=2))
