"""PyYAML and Python's json judge what is read from a document, and what an edit makes of it."""

import itertools
import json
import random
import re
import subprocess

import pytest
import yaml

from support.mounts import BINARY, PATIENCE

PROGRAM = BINARY.parent / "tests" / "format" / "format_text"


def run(text, *arguments):
    data = text if isinstance(text, bytes) else text.encode()
    return subprocess.run([PROGRAM, *arguments], input=data, capture_output=True, timeout=PATIENCE)


def output(text, *arguments):
    result = run(text, *arguments)
    assert result.returncode == 0, (result.stderr, text)
    return result.stdout.decode()


def load(text):
    """As GPT-NeoX does."""
    return yaml.load(text, Loader=yaml.FullLoader)


def exactly(value):
    """Tells 1 from 1.0 and from True, and takes a NaN for a NaN."""
    return json.dumps(value, sort_keys=True)


def assert_reads_as_pyyaml(text):
    assert exactly(json.loads(output(text, "yaml"))) == exactly(load(text)), text


def test_every_short_spelling_of_a_number():
    spellings = ["".join(signs) for size in range(1, 6) for signs in itertools.product("019_.:e-x", repeat=size)]
    spellings += ["0b101", "-0b1_1", "0b2", "+0x1F", "0X1F", "0o17", "+12", "+1.5", "1.5E+3", "1:59:59", "1:60", "+.5"]
    spellings += [".inf", "-.Inf", "+.INF", ".iNf", ".nan", "-.nan", "inf", "nan", "9223372036854775807", "1,000"]
    constructor, resolver = yaml.constructor.FullConstructor(), yaml.resolver.Resolver()
    want = {}
    for text in spellings:
        if text == "-" or text.endswith(":") or re.fullmatch(r"-?0x_+", text):  # no scalar; PyYAML crashes
            continue
        value = constructor.construct_object(yaml.ScalarNode(resolver.resolve(yaml.ScalarNode, text, (1, 0)), text))
        is_meant_as_float = re.fullmatch(r"(-?\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)e-?\d+", text)
        want[text] = float(text.replace("_", "")) if is_meant_as_float else value
    got = json.loads(output("".join(f'"{text}": {text}\n' for text in want), "yaml"))
    assert [text for text in want if repr(got[text]) != repr(want[text])] == []


def test_words():
    words = ["yes", "no", "true", "false", "on", "off", "null", "none", "y", "n", "~", "yes no", "no No"]
    cases = [str.lower, str.upper, str.title, lambda word: word.title().swapcase()]
    assert_reads_as_pyyaml("".join(f"- {case(word)}\n- '{case(word)}'\n" for word in words for case in cases))


DOCUMENTS = [
    "",
    "# nothing\n",
    "a:\nb: ''\n? c\n",
    "a: 1\nb: 2\na: 3\n",
    "%YAML 1.1\n---\na: 1\n...\n",
    "\ufeffé: ü\r\nb: 2\r\n",
    "a: !!str 1\nb: !!int '0x10'\nc: !!float 010\nd: !!bool 'oN'\ne: !!null x\nf: ! '2'\ng: !!float -.5\nh: !!str\n",
    "a: !!python/tuple [1, 2]\nb: !!python/int '3'\nc: !!map {d: !!seq []}\ne: !<tag:yaml.org,2002:int> '4'\n",
    "a: |\n  true\nb: >-\n  1\n  2\nc: |+\n  x\n\nd: 1\n  2\n",
    "a: \"\\x41\\u00e9\\n\\\n  b\"\nb: 'it''s' # not\nc: x#y\n",
    "a: &x {p: 1, q: 1}\nb: &y {<<: *x, q: 2, r: 2}\nr: 3\n<<: [*y, {p: 4, s: 4}]\n'<<': 5\n",
    "&k a: &v [&n 1, *n]\nb: {*k : *v}\n",
]


@pytest.mark.parametrize("text", DOCUMENTS)
def test_documents(text):
    assert_reads_as_pyyaml(text)


class Author:
    """Writes a random document, with few keys so that they collide."""

    KEYS = ("a", "b", "c-d", "é")
    SCALARS = ("2", "0x10", "1_0", "yes", "Off", "~", "1.0e-7", "1.0e+20", ".inf", "'2'", "ü x", "!!int '3'", "!!str 4")

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.anchors = []
        self.mappings = []
        self.serial = itertools.count()

    def chance(self, probability):
        return self.random.random() < probability

    def value(self, indent, is_mapping=False):
        """`indent` is None in flow style."""
        known = self.mappings if is_mapping else self.anchors
        if known and self.chance(0.35):
            return f"*{self.random.choice(known)} "
        is_mapping = is_mapping or self.chance(0.15)
        if is_mapping:
            text = self.mapping(None if indent is None or self.chance(0.5) else indent + 2)
        elif self.chance(0.1):
            text = f"[{self.value(None)}, {self.value(None)}]"
        elif indent is not None and self.chance(0.15):
            text = self.random.choice(["", f"|\n{' ' * indent}  2"])
        else:
            text = self.random.choice(self.SCALARS)
        if self.chance(0.5):
            return text
        self.anchors.append(name := f"n{next(self.serial)}")
        self.mappings += [name] * is_mapping
        return f"&{name} {text}"

    def mapping(self, indent, size=2):
        keys = self.random.choices(self.KEYS, k=size) + ["<<"] * self.chance(0.3)
        self.random.shuffle(keys)
        entries = [f"{key}: {self.value(indent, key == '<<')}" for key in keys]
        if indent is None:
            return "{" + ", ".join(entries) + "}"
        return "".join(f"\n{' ' * indent}{entry}\n# note" for entry in entries)

    def document(self):
        text = self.mapping(self.random.choice([None, 0, 0, 2]), size=4) + "\n"
        return text.replace("\n", "\r\n") if self.chance(0.2) else text


def test_random_documents_are_read_and_edited():
    for seed in range(300):
        author = Author(seed)
        text = author.document()
        assert_reads_as_pyyaml(text)
        changes = {key: author.random.choice([2, 64, 1e-9, "on"]) for key in author.random.sample(Author.KEYS, 2)}
        changes = {key: value for key, value in changes.items() if load(text).get(key) != value}
        edited = output(text, "yaml", json.dumps(changes))
        assert exactly(load(edited)) == exactly(load(text) | changes), (text, edited)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a: &n 2 # kept\nb: [*n]\n", "a: 4 # kept\nb: [2]\n"),
        ("b: &n 2\na: *n\n", "b: &n 2\na: 4\n"),
        ("b: &m {a: 2}\n<<: *m\n", '"a": 4\nb: &m {a: 2}\n<<: *m\n'),
        ("--- !!map\n? b\n: 1\n", '--- !!map\n"a": 4\n? b\n: 1\n'),
        ("a:\n---\n", "a: 4\n---\n"),
    ],
)
def test_an_edit_leaves_the_rest_of_the_text(before, after):
    assert output(before, "yaml", '{"a": 4}') == after


def laughs(shape):
    return "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {shape.replace('*', f'*a{n}')}\n" for n in range(100))


REFUSED = {
    "input:2:1: a second document": "a: 1\n---\na: 2\n",
    "input:1:4: the alias *x has no anchor": "a: *x\n",
    "the alias *x stands within its own value": "a: &x [*x]\n",
    "input:1:4: the tag !include": "a: !include b.yml\n",
    '"two" is not a value of the type !!int': "a: !!int two\n",
    "input:2:1: << merges only a mapping": "a: 1\n<<: [1]\n",
    "a second <<": "<<: {a: 1}\n<<: {b: 2}\n",
    "where a key belongs": "[a]: 1\n",
    "nests more than 64": laughs("[*]"),
    "with its aliases written out": laughs("[*, *]"),
    "passes 32 MiB": laughs("{<<: [*, *]}"),
    "UTF-16": "a: 1\n".encode("utf-16"),
    "save it as UTF-8": "a: 1\n".encode("utf-16-be"),
    "input:2:4: this is not YAML: invalid trailing UTF-8": "a: 1\n# é b\n".encode("latin-1"),
    "cannot be set in it": "{a, b: 1}",
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_refusals_name_the_cause(phrase):
    result = run(REFUSED[phrase], "yaml", '{"a": 4}')
    assert result.returncode == 1 and phrase in result.stderr.decode()


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1, "b": 2, "\\u0061": {"c": 3}, "b": null}',
        "[2, 2.0, 2e0, -0, -0.0, 1e-5, 1E400, 1e-400, 0.1, 5e-324, 1.7976931348623157e308, NaN, Infinity, -Infinity]",
        f"[{2**63 - 1}, {2**63}, {-(2**63)}, {-(2**63) - 1}, {10**30}, {10**30}.0]",
        '\r\n\t["\\ud83d\\ude00 \\/ \\" é \x7f", true, {}, [], {"": ""}] \r\n',
    ],
)
def test_json_is_read_and_written_as_python_does(text):
    assert repr(json.loads(output(text, "json"))) == repr(json.loads(text))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [('{"a": 1,\n}', "input:1:8: not valid JSON: a comma follows the last item"), ("// a\n{}", "no comments")],
)
def test_common_slips_in_json_are_named(text, phrase):
    assert phrase in run(text, "json").stderr.decode()


def test_json_with_one_wrong_character_is_read_only_if_python_reads_it():
    text = '{"a": [-1.5e3, 0, true], "b\\n": null}'
    mutants = [text[:at] + new + text[at + 1 :] for at in range(len(text)) for new in ["", *' ,0."-e\f]']]
    for mutant in mutants:
        result = run(mutant, "json")
        try:
            want = json.loads(mutant)
        except json.JSONDecodeError:
            assert result.returncode == 1 and b"input:1:" in result.stderr, mutant
        else:
            assert repr(json.loads(result.stdout)) == repr(want)
