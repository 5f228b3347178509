"""Seeded changes to bytes and to JSON values."""

import copy
import math
import re

NUMBERS = [0, 1, -1, 2, -100, 255, 0.5, -0.5, 2**31, 2**63, -(2**63), 10**30, 10**400, 1e308, 1e-320]
NUMBERS += [math.inf, math.nan]
TEXTS = ["", " ", "\n", "x", "0", "-1", "1e999", "nan", "inf", "true", "no", "none", "null", "é東😀", "\ud800", "a\0b"]
TEXTS += ["[]", "{}", "[1]", '["a"]', '{"a": 1}', "[{}]", "[[]]", "{", '"', ",", "a,b", "²", "x" * 5000, "9" * 5000]
TEXTS += ["[" * 2000, "[" * 700 + "]" * 700, '{"a":' * 700 + "1" + "}" * 700]
CONTAINERS = [[], {}, [None], [[]], [{}], [""], [1, "a"], [["a", "b"]], {"a": None}, {"": ""}, {"a": {"b": []}}]
VALUES = [None, True, False, *NUMBERS, *TEXTS, *CONTAINERS]

_INTEGERS = [b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\x80", b"\0\0\1\0", b"\xfe\xff\xff\xff\x0f"]
# A URI, or a path that starts at the root, at the home folder or above the working directory.
_LEAVES_THE_FOLDER = re.compile(r"""://|\.\.|(^|[\s"'\[{,:=])[/~]""")


def is_local(text):
    return not _LEAVES_THE_FOLDER.search(text)


def mutate_bytes(rng, data, tokens=(), keep_length=False):
    """`tokens` mean something in the format. A binary format, with its offsets, mostly needs `keep_length`."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 6])):
        if keep_length:
            _overwrite(rng, data)
        else:
            _edit(rng, data, tokens)
    return bytes(data)


def _overwrite(rng, data):
    if not data:
        return
    start = rng.randrange(len(data))
    flipped = bytes([data[start] ^ (1 << rng.randrange(8))])
    new = rng.choice([flipped, flipped, rng.randbytes(1), rng.choice(_INTEGERS)])[: len(data) - start]
    data[start : start + len(new)] = new


def _edit(rng, data, tokens):
    # Readers decide much from the first bytes, and end at the last.
    start = rng.choice([0, len(data), rng.randint(0, min(len(data), 40)), *(rng.randint(0, len(data)) for _ in "abc")])
    stop = start + rng.choice([1, 1, 2, 8, 60])
    token = rng.choice(tokens) if tokens else rng.randbytes(1)
    match rng.choice(["insert", "insert", "insert", "replace", "delete", "copy", "cut", "overwrite", "repeat"]):
        case "insert":
            data[start:start] = token
        case "replace":
            data[start:stop] = token
        case "delete":
            del data[start:stop]
        case "copy":
            target = rng.randint(0, len(data))
            data[target:target] = data[start:stop]
        case "cut":
            del data[start:]
        case "overwrite":
            _overwrite(rng, data)
        case "repeat":
            data[start:start] = token * (
                rng.choices([3, 200, 3000, 140_000], weights=[8, 8, 3, 1])[0] // len(token) + 1
            )


def mutate_value(rng, value, words=(), values=VALUES):
    """A changed copy. `words` mean something as a key or as a value."""
    holder = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(holder))
        parent, key = rng.choice(places)
        other_parent, other_key = rng.choice(places)
        other = copy.deepcopy(other_parent[other_key])
        word = rng.choice(words) if words else "a"
        new = copy.deepcopy(rng.choice([*rng.choices(values, k=3), word, other]))
        action = rng.choice(["replace", "replace", "replace", "wrap", "delete", "add", "rename"])
        if action == "wrap":
            parent[key] = rng.choice([[parent[key]], {word: parent[key]}])
        elif action == "replace" or parent is holder:
            parent[key] = new
        elif action == "delete":
            del parent[key]
        elif isinstance(parent, list):
            parent.insert(key, new)
        elif action == "add":
            parent[word] = new
        else:
            parent[word] = parent.pop(key)
    return holder[0]


def _places(container):
    """Each container inside it, with each of its keys or indices."""
    keys = list(container) if isinstance(container, dict) else range(len(container))
    for key in keys:
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])
