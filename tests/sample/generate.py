"""Writes gpt/, the checkpoint that scripts/demo mounts: a random 2-layer GPT as 2 ranks would save it.

cd tests && python -m sample.generate
"""

from argparse import Namespace
from pathlib import Path

from support.models import Gpt

FOLDER = Path(__file__).parent / "gpt"


def sample_model(mp):
    """The files name their own head count and padding, so they mount with no option."""
    model = Gpt(hidden=24, heads=12, vocab=100, vocab_multiple=8, version=2)
    args = Namespace(
        num_layers=model.layers,
        hidden_size=model.hidden,
        num_attention_heads=model.heads,
        vocab_size=model.vocab,
        make_vocab_size_divisible_by=model.vocab_multiple,
        padded_vocab_size=model.vocab + -model.vocab % (model.vocab_multiple * mp),
        model_parallel_size=mp,
    )
    model.extra = {"args": args}
    return model


if __name__ == "__main__":
    sample_model(2).save_tag(FOLDER, 2)
