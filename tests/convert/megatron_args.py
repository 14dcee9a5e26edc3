"""python megatron_args.py SHARD FLAG...

Gives the shard the `args` that Megatron-LM 0.21 makes of these flags, and prints the name of every setting that it has.
It runs in a process of its own, since the other tests import an earlier release.
"""

import ast
import dataclasses
import sys
import typing
from pathlib import Path

import torch
import typing_extensions

PACKAGE = Path(sys.prefix) / "megatron-0.21.0"  # see scripts/python-env


def set_while_running():
    for path in (PACKAGE / "megatron/training").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "args"
            ):
                yield node.attr


def main():
    shard = sys.argv.pop(1)
    sys.path.insert(0, str(PACKAGE))
    typing.override = typing_extensions.override  # all that it needs of Python 3.12
    torch.compile = lambda function=None, **_: function or torch.compile  # takes seconds, and nothing is run
    from megatron.core.transformer.transformer_config import MLATransformerConfig
    from megatron.training import arguments

    assert Path(arguments.__file__).is_relative_to(PACKAGE), "run scripts/python-env"
    args = arguments.parse_and_validate_args()
    state = torch.load(shard, weights_only=False)
    args.padded_vocab_size = state["args"].padded_vocab_size  # as building the tokenizer would
    torch.save(state | {"args": args}, shard)
    print("\n", *vars(args), *(field.name for field in dataclasses.fields(MLATransformerConfig)), *set_while_running())


if __name__ == "__main__":
    main()
