"""The tokenizer in a GGUF file: llama.cpp must give the ids that the source's own tokenizer gives."""

import json
import shutil
import stat

import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer
from transformers.tokenization_utils_base import generate_merges

from serving import tiny
from serving.tiny import LLAMA3, QWEN, TEMPLATE, TEXTS, WORDS, byte_pairs, edit_json, pieces, read_json, split_by
from support import llama_cpp

GGUF = {"as": "gguf"}
TEXT = "".join(TEXTS)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def by_case(tail, digits):
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{a}{LOWER}{b}{tail}" for a, b in ("*+", "+*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


PLAIN = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTE_LEVEL = {
    "llama-bpe": {"pre_tokenizer": split_by(LLAMA3), "ignore_merges": True, "bos": True},
    "smaug-bpe": {"pre_tokenizer": split_by(LLAMA3)},
    "dbrx": {"pre_tokenizer": split_by(LLAMA3, "removed", True)},
    "qwen2": {"pre_tokenizer": split_by(QWEN)},
    "tekken": {"pre_tokenizer": split_by(by_case("", r"\p{N}")), "ignore_merges": True},
    "gpt-4o": {"pre_tokenizer": split_by(by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"), "removed", True)},
    "smollm": {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), PLAIN])},
    "gpt-2": {"pre_tokenizer": PLAIN},
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return tiny.save(tmp_path_factory.mktemp("weights"), "phi3", tokenizer=None, **sizes)


@pytest.fixture
def folder(weights, tmp_path):
    return shutil.copytree(weights, tmp_path / "model")


def file_of(ckptfs, folder, **options):
    return ckptfs.export(folder, **GGUF, **options) / "model.gguf"


def assert_tokenizes_alike(ckptfs, folder, text):
    file = file_of(ckptfs, folder)
    assert llama_cpp.tokenize(file, text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return llama_cpp.keys(file)


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_byte_level(ckptfs, folder, name):
    byte_pairs(folder, **BYTE_LEVEL[name])
    keys = assert_tokenizes_alike(ckptfs, folder, f"{TEXT}<|start|>a<think><|end|> b")
    assert keys["tokenizer.ggml.pre"] == name and keys["tokenizer.chat_template"] == TEMPLATE
    assert keys["tokenizer.ggml.token_type"][399:404] == [1, 3, 3, 4, 5]
    assert (keys["tokenizer.ggml.bos_token_id"], keys["tokenizer.ggml.eos_token_id"]) == (400, 401)


@pytest.mark.parametrize("settings", [{}, {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "<b>"]}])
def test_sentencepiece(ckptfs, folder, settings):
    pieces(folder, **settings)
    edit_json(folder / "config.json", bos_token_id=1, eos_token_id=2)
    (folder / "added_tokens.json").write_text('{"<|user|>": 400, "<image>": 416}')
    text = f"{TEXT}<b>     x"
    want = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(text, add_bos=True)
    mount = ckptfs.mount(folder, **GGUF)
    assert llama_cpp.tokenize(mount / "model.gguf", f"{text}<|user|>") == [*want, 400]
    assert llama_cpp.keys(mount / "model.gguf")["tokenizer.chat_template"] == TEMPLATE
    assert "from the id 416 on" in mount.log()


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GemmaTokenizer"])
def test_sentencepiece_as_transformers_saves_it(ckptfs, folder, tmp_path, kind):
    """It leaves out tokenizer.model."""
    pieces(tmp_path, add_dummy_prefix=kind == "LlamaTokenizer", allow_whitespace_only_pieces=True)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind, add_bos_token=True, **tokens)
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    assert assert_tokenizes_alike(ckptfs, folder, TEXT)["tokenizer.ggml.model"] == "llama"


def older_pieces(folder, *more):
    """As Llama 2 and Phi-3 were published."""
    pieces(folder)
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    vocab = {piece: id for id, piece in enumerate([*map(model.id_to_piece, range(400)), *more])}
    tokenizer = Tokenizer(models.BPE(vocab, generate_merges(vocab), unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


def test_added_tokens_that_take_up_spaces(ckptfs, folder):
    tokenizer = older_pieces(folder, "▁▁▁")
    tokenizer.add_tokens([AddedToken("▁▁▁", normalized=False)] if "▁▁" in tokenizer.get_vocab() else [])
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("<|user|>", rstrip=True, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert_tokenizes_alike(ckptfs, folder, f"{TEXT}<|user|>\n  The      capital")


def test_files_as_people_save_them_give_the_same_view(ckptfs, folder):
    byte_pairs(folder)
    want = file_of(ckptfs, folder).read_bytes()
    content = read_json(folder / "tokenizer.json")
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    content["normalizer"] = {"type": "NFC"}
    del content["model"]["type"]
    for how in {"indent": 2, "sort_keys": True}, {"separators": (",", ":"), "ensure_ascii": False}:
        (folder / "tokenizer.json").write_text(json.dumps(content, **how), encoding="utf-8-sig", newline="\r\n")
        (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
        assert file_of(ckptfs, folder).read_bytes() == want


def test_a_vocabulary_of_many_slices(ckptfs, tmp_path):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in letters[:150] for b in letters]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate([*letters, *map("".join, merges)])}, merges))
    tokenizer.pre_tokenizer = PLAIN
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": tokenizer.get_vocab_size()}
    folder = tiny.save(tmp_path, "llama", tokenizer=None, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = TEXT + "".join(map(chr, range(32, 127)))
    assert llama_cpp.tokenize(file_of(ckptfs, folder), text) == tokenizer.encode(text).ids


def test_named_templates_and_a_second_token_to_stop_at(ckptfs, folder):
    byte_pairs(folder)
    (folder / "chat_template.jinja").unlink()
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates, pad_token={"content": "<think>"})
    edit_json(folder / "generation_config.json", eos_token_id=[401, 400])
    keys = llama_cpp.keys(file_of(ckptfs, folder))
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("a", "b")
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "padding")] == [401, 400, 402]


def warnings(ckptfs, folder):
    with ckptfs.mount(folder, **GGUF) as mount:
        return mount.log()


def test_tokens_to_stop_at_are_kept_or_warned_of(ckptfs, folder):
    byte_pairs(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[400, 401, 402, 7])
    keys = llama_cpp.keys(file_of(ckptfs, folder))
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [401, 400, 402]
    assert "go on after the token 7" in warnings(ckptfs, folder)
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>")
    for name in "config.json", "generation_config.json":
        edit_json(folder / name, eos_token_id=None)
    log = warnings(ckptfs, folder)
    assert "lacks '<|im_end|>'" in log and "nothing names the token that ends" in log


def test_what_llama_cpp_cannot_follow_is_warned_of(ckptfs, folder):
    tokenizer = older_pieces(folder)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.add_special_tokens([AddedToken(text, rstrip=True, special=True) for text in ("</s>", "<|end|>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", add_prefix_space=False)
    assert "llama.cpp" not in warnings(ckptfs, folder)
    assert_tokenizes_alike(ckptfs, folder, "The capital<|end|> of")

    tokenizer.add_special_tokens(["<|im_start|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_prefix_space=True)
    log = warnings(ckptfs, folder)
    assert "such as <|im_start|>" in log and "after every special token" in log

    byte_pairs(folder, PLAIN)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert "tokenizer_class Qwen2Tokenizer" in warnings(ckptfs, folder)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"402": {"content": "<plan>"}})
    ckptfs.refuses(folder, "<think>", "<plan>", "agree", **GGUF)


def test_the_file_is_as_closed_as_its_tokenizer_and_follows_it(ckptfs, folder):
    byte_pairs(folder)
    (folder / "model.safetensors").chmod(0o644)
    mount = ckptfs.mount(folder, **GGUF)
    assert (mount / "model.gguf").stat().st_mode & stat.S_IROTH
    (folder / "chat_template.jinja").write_text("secret")
    (folder / "chat_template.jinja").chmod(0o600)
    file = ckptfs.mount(folder, **GGUF) / "model.gguf"
    assert not file.stat().st_mode & stat.S_IROTH and llama_cpp.keys(file)["tokenizer.chat_template"] == "secret"


def test_what_llama_cpp_would_tokenize_otherwise_is_refused(ckptfs, folder):
    byte_pairs(folder, split_by(WORDS % r"\p{N}{1,2}"))
    ckptfs.refuses(folder, "tokenizer.json", "pre-tokenizer", "{1,2}", **GGUF)
    byte_pairs(folder)
    sound = read_json(folder / "tokenizer.json")
    model = sound["model"]
    for changes, words in [
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": model | {"ignore_merges": True}}, "ignore_merges"),
        ({"model": model | {"vocab": model["vocab"] | {"far": 416}}}, "416 rows"),
        ({"model": model | {"vocab": model["vocab"] | {"twin": 7}}}, "no id of its own"),
        ({"model": model | {"merges": [["no", "such"]]}}, "makes no token"),
        ({"added_tokens": [{"id": 410, "content": "a"}]}, "twice"),
        ({"post_processor": {"type": "BertProcessing"}}, "BertProcessing"),
    ]:
        (folder / "tokenizer.json").write_text(json.dumps(sound | changes))
        ckptfs.refuses(folder, "tokenizer.json", words, **GGUF)
    (folder / "tokenizer.json").write_text(json.dumps(sound)[:-500])
    ckptfs.refuses(folder, "tokenizer.json:1:", "not valid JSON", **GGUF)

    content = json.loads(older_pieces(folder).to_str())
    content["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(content))
    ckptfs.refuses(folder, "does not merge every two pieces", **GGUF)
    (folder / "tokenizer.json").unlink()
    for changes, words in [
        ({"model_type": "unigram", "hard_vocab_limit": False}, "BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalization"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"byte_fallback": False, "vocab_size": 150}, "byte_fallback"),
    ]:
        pieces(folder, **changes)
        ckptfs.refuses(folder, "tokenizer.model", words, **GGUF)
    (folder / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    ckptfs.refuses(folder, "no SentencePiece model", **GGUF)
