"""The syntax of PTX: a module's variables and functions, and the statements of a function."""

import re
import struct
from collections.abc import Iterator

from attrs import frozen


class UnsupportedError(Exception):
    """PTX that the simulator does not know."""


@frozen
class Variable:
    name: str
    space: str
    type: str
    size: int
    alignment: int
    values: tuple[str, ...] = ()


@frozen
class Function:
    name: str
    is_entry: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    bounds: dict[str, tuple[int, ...]]  # maxntid, reqntid and their kin
    body: str
    line: int


@frozen
class Module:
    target: int
    variables: dict[str, Variable]
    functions: dict[str, Function]


_IGNORED = re.compile(r"^[ \t]*\.(?:version|target|address_size|file|loc)\b.*|//.*", re.MULTILINE)
_HEAD = re.compile(r"\s*([^;{=]+)([;{=])")
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\((.*?)\))?\s*([\w$]+)\s*(?:\((.*?)\))?(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"(?:\.(?:visible|extern|weak)\s+)*\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?"
    r"\.([bsuf]\d+)\s+(?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?([\w$]+)\s*(?:\[(\d*)\])?"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:|[^;]+;)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_BRACE = re.compile("[{}]")


def variable(text: str, values: str = "") -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if not found:
        raise UnsupportedError(f"unknown declaration `{text.strip()}`")
    space, alignment, type_, name, count = found.groups()
    each = int(type_[1:]) // 8
    size = each if count is None else each * int(count or 0)
    return Variable(name, space, type_, size, int(alignment or each), tuple(re.findall(r"[^\s,{}]+", values)))


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise UnsupportedError("a brace is never closed")


def _function(head: re.Match, body: str, line: int) -> Function:
    kind, results, name, parameters, rest = head.groups("")
    lists = [tuple(variable(part) for part in text.split(",") if part.strip()) for text in (results, parameters)]
    bounds = {key: tuple(map(int, re.findall(r"\d+", numbers))) for key, numbers in re.findall(r"\.(\w+)([^.]*)", rest)}
    if unknown := bounds.keys() - {
        "maxntid",
        "reqntid",
        "minnctapersm",
        "maxnreg",
        "noreturn",
        "explicitcluster",
        "reqnctapercluster",
    }:
        raise UnsupportedError(f"unknown directive .{min(unknown)} on {name}")
    return Function(name, kind == "entry", *lists, bounds, body, line)


def parse(source: str) -> Module:
    """Split a module up. The body of a function stays text until it is launched."""
    target = re.search(r"^\s*\.target\s+sm_(\d+)", source, re.MULTILINE)
    if not target:
        raise UnsupportedError("this is not PTX: it names no .target")
    text = _IGNORED.sub("", source)
    variables, functions, at = {}, {}, 0
    while found := _HEAD.match(text, at):
        (head, mark), start = found.groups(), found.end()
        end = _closing_brace(text, start) if mark == "{" else text.index(";", start - 1)
        at = end + 1
        if signature := _FUNCTION.search(head):
            if mark == "{":
                function = _function(signature, text[start:end], text.count("\n", 0, start) + 1)
                functions[function.name] = function
        elif not head.startswith((".section", ".pragma")):
            declared = variable(head, text[start:end])
            variables[declared.name] = declared
    return Module(int(target[1]), variables, functions)


def statements(function: Function) -> Iterator[tuple[int, str]]:
    """Each brace, label, directive and instruction, with its line."""
    line, at = function.line, 0
    for found in _STATEMENT.finditer(function.body):
        line += function.body.count("\n", at, found.start(1))
        at = found.start(1)
        yield line, found[1].rstrip("; \t\n")


def operands(text: str) -> list[str]:
    return [operand.rstrip() for operand in _OPERAND.findall(text)]


def elements(operand: str) -> list[str]:
    """The members of a vector or of an argument list; a scalar is its own only member."""
    return operand.strip("{}()").replace(",", " ").split()


def literal(text: str, type_: str) -> int:
    """The bits of a number. A float takes the width of the instruction's type."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        if (text[1] in "dD") == type_.endswith("64") or type_[0] != "f":
            return int(text[2:], 16)
        value = struct.unpack(">d" if text[1] in "dD" else ">f", bytes.fromhex(text[2:]))[0]
    elif "." in text:
        value = float(text)
    else:
        digits = text.rstrip("U")
        value = int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
        if type_ not in ("f32", "f64"):
            return value % 2**64
    return int.from_bytes(struct.pack("<d" if type_.endswith("64") else "<f", value), "little")
