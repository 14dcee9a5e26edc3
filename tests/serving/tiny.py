"""Small models with rows that fill every kind of block, and tokenizers for them."""

import io
import json
import random

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM

transformers.logging.disable_progress_bar()

TEXTS = [
    "The capital of France is",
    "I'LL say it's 1234567 or 3.14159, we've 33 333 3333! camelCase/HTTPServer",
    "def f(x):\n\tif x:\n\t\treturn  x.y(-z)\n\n\n# done...\n",
    "naïve café, Привет мир, 你好世界 🦙",
]
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3, QWEN = WORDS % r"\p{N}{1,3}", WORDS % r"\p{N}"
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
ROPE = {"rope_type": "default", "rope_theta": 3000.0}
SETTINGS = {
    "vocab_size": 416,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-4,
    "bos_token_id": 400,
    "eos_token_id": 401,
    "pad_token_id": None,
    "rope_parameters": ROPE,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
TOKENS = torch.arange(100, 132)[None]


def corpus():
    draw = random.Random(0)
    words = " ".join(TEXTS).split(" ")
    return TEXTS * 20 + [" ".join(draw.sample(words, 8)) for _ in range(50)]


def split_by(pattern, behavior="isolated", invert=False):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), behavior, invert), as_bytes])


def byte_pairs(folder, pre_tokenizer=None, ignore_merges=False, bos=False):
    """Its merges cross every word boundary, so that a wrong pre-tokenizer shows."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or split_by(QWEN)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.add_tokens(["<think>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 400)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def pieces(folder, **changes):
    """With the settings of Llama 2's."""
    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": 400,
        "byte_fallback": True,
        "split_digits": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus()), model_writer=model, **settings | changes)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def randomize(model):
    """Sharp attention, and uneven rows and columns."""
    for name, weight in model.named_parameters():
        if weight.dim() == 1 or "bias" in name:
            weight.data.normal_(float("norm" in name), 0.2)
        else:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
            weight.data *= (torch.rand(weight.shape[-1]) + 0.5) * (torch.rand(*weight.shape[:-1], 1) + 0.5)
    return model


def build(kind, **settings):
    """It has a row and a block of zeros."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(SETTINGS | settings)))
    model = randomize(AutoModelForCausalLM.from_config(config))
    first = model.model.layers[0].self_attn.o_proj.weight.data
    first[:128, :128], first[-1] = 0, 0
    return model.eval()


def save(folder, kind, dtype=torch.bfloat16, tokenizer=byte_pairs, **settings):
    build(kind, **settings).to(dtype).save_pretrained(folder)
    if tokenizer:
        tokenizer(folder)
    return folder


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


@torch.no_grad()
def logits(folder, tokens=TOKENS, **how):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **how)
    assert not any(report.values()), report
    return model(tokens).logits


def distance(got, want):
    got, want = (torch.as_tensor(values).double() for values in (got, want))
    return ((got - want).norm() / want.norm()).item()
