"""GPT-NeoX saves its configs/ in each tag. People also keep one beside the tags."""

import shutil

import pytest
import yaml

from layout.pipeline_models import VOCAB, Pipe, layer_name
from support.mounts import contents
from support.trees import assert_same, load

MODEL = Pipe("gpt-neox")


@pytest.fixture
def root(tmp_path):
    MODEL.save(tmp_path / "step7", mp=2, pp=2)
    (tmp_path / "latest").write_text("step7")
    return tmp_path


@pytest.mark.parametrize(("mp", "pp"), [(1, 1), (3, 4)])
def test_the_only_one_is_rewritten_beside_the_tag_too(ckptfs, root, mp, pp):
    shutil.move(root / "step7/configs", root)
    (root / "configs/old").mkdir()
    (root / "configs/old/model.yml").write_text("model_parallel_size: 8")
    mount = ckptfs.mount(root, mp=mp, pp=pp, vocab=VOCAB)
    files = contents(mount / "configs")
    assert yaml.safe_load(files.pop("model.yml")) == MODEL.config(mp, pp)
    assert files == {"old/model.yml": b"model_parallel_size: 8"} and not (mount / "step7/configs").exists()
    assert contents(ckptfs.export(root, mp=mp, pp=pp, vocab=VOCAB)) == contents(mount)


def test_a_tag_with_its_own_ignores_the_one_beside_it(ckptfs, root):
    """Were this taken for what the tag's own leaves out, the ranks' biases would be summed."""
    Pipe("gpt-neox", summed=True).save_config(root, 8, 8)
    (root / "configs/small.yml").write_text("num_layers: 1")
    mount = ckptfs.mount(root, mp=3, pp=1, vocab=VOCAB)
    MODEL.assert_view(mount / "step7", 3, 1)
    assert contents(mount / "configs") == contents(root / "configs")


def test_an_empty_file_is_named(ckptfs, root):
    (root / "step7/configs/model.yml").write_text("")
    ckptfs.refuses(root, "configs/model.yml is empty", mp=3, vocab=VOCAB)


def test_the_folder_and_its_files_keep_their_own_modes(ckptfs, root):
    configs = root / "step7/configs"
    (configs / "token").write_text("private")
    (configs / "token").chmod(0o600)
    configs.chmod(0o711)
    shown = ckptfs.mount(root, mp=3, vocab=VOCAB) / "step7/configs"
    assert [path.stat().st_mode & 0o777 for path in (shown, shown / "token")] == [0o711, 0o600]


@pytest.mark.parametrize(
    "text",
    [
        "checkpoint_activations: &on true\ngpt_j_residual: *on\nmodel_parallel_size: &n 2\nnum_workers: *n\n",
        "num_workers: &n 0x2\nmodel-parallel-size: *n\ngpt_j_residual: no\ngpt_j_residual: !!bool 'YES'\n",
        "<<: [{gpt-j-residual: On, model-parallel-size: 2}, {gpt-j-residual: Off}]\n",
    ],
)
def test_it_means_what_it_means_to_pyyaml(ckptfs, tmp_path, text):
    model = Pipe("gpt-neox", summed=True)
    source = model.save(tmp_path, mp=2, pp=1)
    text += f"num_layers: {model.blocks}\n"
    (source / "configs/model.yml").write_text(text)
    mount = ckptfs.mount(source, mp=3, vocab=VOCAB)
    for rank in range(3):
        assert_same(load(mount / layer_name(2, rank)), model.layer(2, 3, rank))
    want = {key: 3 if "parallel" in key else value for key, value in yaml.full_load(text).items()}
    assert yaml.full_load((mount / "configs/model.yml").read_text()) == want


def test_a_file_past_the_limit_is_refused(ckptfs, root):
    with open(root / "step7/configs/large.yml", "w") as file:
        file.truncate((16 << 20) + 1)
    ckptfs.refuses(root, "large.yml is too large", mp=1)
