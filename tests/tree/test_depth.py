"""The limit on how deep folders go."""

from support.models import Gpt


def test_past_it_comes_a_refusal(ckptfs, tmp_path):
    source = Gpt(layers=1).save(tmp_path, 1)
    deepest = source.joinpath(*"d" * 64)
    deepest.mkdir(parents=True)
    assert ckptfs.export(source).joinpath(*"d" * 64).is_dir()
    (deepest / "d").mkdir()
    assert "more than 64 folders deep" in ckptfs.run("export", source, ckptfs.scratch / "deep", status=1).stderr
