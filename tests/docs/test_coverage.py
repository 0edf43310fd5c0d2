"""docs/coverage.md names only things that exist, and leaves out nothing that the five listings declare."""

import pkgutil
import re
from fnmatch import fnmatchcase

import pytest

from tests.data import ROOT, data_file


def rows_under(heading):
    """The patterns, the implementation and the note of each row."""
    [section] = [
        each for each in (ROOT / "docs/coverage.md").read_text().split("\n## ") if each.startswith(heading)
    ]
    for names, target, note in re.findall(r"^\| (`.*?) \| (.*?) \|(.*)\|$", section, re.M):
        yield re.findall("`(.*?)`", names), None if target == "none" else target.strip("`"), note.strip()


# Each of these gives (owner, member, number), with "" where there is none.


def android(text):
    yield from ((name, "", "") for name in re.findall(r"^(?:type|func|const) (\w+)", text, re.M))
    yield from ((*pair, "") for pair in re.findall(r"^func \(\*(\w+)\) (\w+)", text, re.M))
    for owner, body in re.findall(r"^type (\w+) (?:struct|interface) \{\n(.*?)^\}", text, re.M | re.S):
        yield from ((owner, member, "") for member in re.findall(r"^\t(\w+)", body, re.M))
    for name, kind, number in re.findall(r"^\t(\w+) +(\w*) *= (\S+)", text, re.M):
        yield (kind, name, number) if kind[:1].isupper() else (name, "", "")


def onnx_runtime(text):
    return [(name, "", "") for name in re.findall(r"public\sstatic\s.*?([\w$]+)\(", text)]


def ev_abi(text):
    names = re.findall(r"sima_ev_\w+|(?<=#define )\w+", text)
    yield from ((name, "", "") for name in names)
    for owner, body in re.findall(r"^(sima_ev_\w+)\n(.*?)^Definition", text, re.M | re.S):
        for name, number in re.findall(r"\| (SIMA_EV_\w+) \| \(= (.*)\)", body):
            shift = re.fullmatch(r"1U << (\d)", number)
            yield owner, name, str(1 << int(shift[1])) if shift else number if number.isdigit() else ""


def cvu_payload(text):
    yield from ((*pair, "") for pair in re.findall(r"(\w+)::(\w+)", text))
    yield from ((name, "", "") for name in re.findall(r"^(SimaPlugin\w+) SimaPlugin", text, re.M))


def op_arg_context(text):
    return [(name, "", "") for name in re.findall(r"^(\w+)\(", text, re.M)]


LISTINGS = {
    "Android": ("nnapi-hal-interface", android, 500),
    "ONNX Runtime": ("sync-notification", onnx_runtime, 20),
    "SiMa.ai's EV": ("ev-tensor-abi", ev_abi, 60),
    "SiMa.ai's CVU": ("cvu-stage-payload", cvu_payload, 85),
    "Ascend": ("op-arg-context", op_arg_context, 25),
}


def plain(name):
    return name.replace("_", "").lower()


def has_member(target, member, number):
    kind = pkgutil.resolve_name(target)
    if hasattr(kind, "__members__"):
        values = [
            int(value) for name, value in kind.__members__.items() if plain(member).endswith(plain(name))
        ]
        return int(number) in values if number else bool(values)
    names = kind.DESCRIPTOR.fields_by_name if hasattr(kind, "DESCRIPTOR") else dir(kind)
    return plain(member) in {plain(name) for name in names if not name.startswith("_")}


@pytest.mark.parametrize("heading", LISTINGS)
def test_each_row_names_something_or_gives_a_reason(heading):
    rows = list(rows_under(heading))
    assert rows
    for names, target, note in rows:
        assert pkgutil.resolve_name(target) is not None if target else note, names


@pytest.mark.parametrize("heading", LISTINGS)
def test_nothing_in_the_listing_is_left_out(heading):
    file, declared_in, at_least = LISTINGS[heading]
    declared = set(declared_in(data_file(f"reference/{file}.txt").read_text()))
    assert len(declared) >= at_least
    targets = {name: target for names, target, _ in rows_under(heading) for name in names}

    def is_covered(owner, member, number):
        if any(fnmatchcase(f"{owner}.{member}".rstrip("."), pattern) for pattern in targets):
            return True
        return member and targets.get(owner) and has_member(targets[owner], member, number)

    assert not sorted(each for each in declared if not is_covered(*each))
