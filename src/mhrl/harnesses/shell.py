"""Shell text as its simple commands. A model wrote the text, so any text is read, in linear time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_DEPTH = 8
"""Of commands inside the words of others. Each level copies the text of all that it holds."""
_CHUNK_BYTES = 256
_MAX_PASSES = 8
_MAX_HUNDREDS_OF_STEPS = 200
"""About a thousand commands. A quoted text or a here-document takes a few steps, however long it is."""
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_ESCAPED = re.compile(r'\\([\\"$`])')


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...] = ()
    """Without their quotes. Nothing is expanded."""
    piped: bool = False
    """It reads what the command before it prints."""
    stdin: str | None = None
    """Its here-document or here-string."""
    output: str = ""
    """`>` or `>>` if what it prints goes to a file."""
    depth: int = 0


def commands(text: str, depth: int = 0) -> Iterator[Command]:
    """In the order in which they would start, whatever the conditions around them."""
    if depth > MAX_DEPTH:
        return
    # tree-sitter-bash 0.25 indexes a table of 256 with any character after a brace, and can crash on it.
    source = text.encode("ascii", "replace").replace(b"\0", b"?").decode()
    pending: list[tuple[Node | None, Command]] = [(_parse(_masked(source)), Command(depth=depth))]
    while pending:
        node, around = pending.pop()
        if node is None:
            yield around
        elif around.depth <= MAX_DEPTH:
            pending += reversed(list(_parts(node, around, source)))


@cache
def _bash() -> Language:
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _masked(source: str) -> bytes:
    """tree-sitter-bash 0.25 ends a here-document at any line that starts with its word: `EOFError`, say.

    Every position stays the same, so the words are still read from the source.
    """
    for word in list(dict.fromkeys(re.findall(r"""<<-? ?['"]?(\w{1,40})""", source)))[:4]:
        source = re.sub(rf"(?m)^([ \t]*+){word}(?=\w)", r"\1" + "_" * len(word), source)
    return source.encode()


def _parse(source: bytes) -> Node:
    """Recovery from errors is quadratic: 32 kB of `a|` takes gigabytes. So the text ends when a budget does.

    The budget counts work and not seconds, so that every machine gives the same labels.
    """
    from tree_sitter import Parser

    reads, steps = 1000 + _MAX_PASSES * len(source) // _CHUNK_BYTES, _MAX_HUNDREDS_OF_STEPS

    def read(start: int, _: object) -> bytes:
        nonlocal reads
        reads -= 1
        return source[start : start + _CHUNK_BYTES] if reads > 0 and steps > 0 else b""

    def count(*_: object) -> bool:
        nonlocal steps
        steps -= 1
        return False

    return Parser(_bash()).parse(read, progress_callback=count).root_node


def _parts(node: Node, around: Command, source: str) -> Iterator[tuple[Node | None, Command]]:
    """Each child with the streams that it inherits. None stands for a finished command."""
    children, plain = node.named_children, Command(depth=around.depth)
    match node.type:
        case "command":
            words = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            yield from ((child, Command(depth=around.depth + 1)) for child in children if child.child_count)
            command = _redirected(around, children, source)
            yield None, replace(command, words=tuple(_unquoted(word, source) for word in words))
        case "redirected_statement":
            redirected = _redirected(around, children, source)
            yield from ((child, plain if child.type in _REDIRECTS else redirected) for child in children)
        case "list" | "pipeline":
            # The grammar hangs a redirection on the whole chain, but bash gives it to the last command.
            piped = around.piped
            for child in node.children:
                if child.is_named:
                    yield child, replace(around if child == children[-1] else plain, piped=piped)
                piped = child.type in ("|", "|&") or (piped and child.type == "comment")
        case _:
            yield from ((child, around) for child in children if child.child_count)


def _redirected(command: Command, children: list[Node], source: str) -> Command:
    redirects = [child for child in children if child.type in _REDIRECTS]
    for part in [*redirects, *(inner for redirect in redirects for inner in redirect.named_children)]:
        if part.type == "heredoc_body":
            command = replace(command, stdin=source[part.start_byte : part.end_byte])
        elif part.type == "herestring_redirect":
            command = replace(command, stdin=_unquoted(part.children[-1], source))
        elif part.type == "file_redirect":
            head = source[part.start_byte : min(part.end_byte, part.start_byte + 32)]
            if to_file := re.match(r"[1&]?(>>?+)\|?+\s*+(?!&|/dev/)", head):
                command = replace(command, output=to_file[1])
    return command


def _unquoted(word: Node, source: str) -> str:
    def piece(node: Node) -> str:
        text = source[node.start_byte : node.end_byte]
        match node.type:
            case "raw_string":
                return text[1:-1]
            case "ansi_c_string":
                return text[2:-1].replace("\\n", "\n")
            case "string":
                return _ESCAPED.sub(r"\1", text[1:-1])
        return text.replace("\\", "")

    word = word.children[0] if word.type == "command_name" and word.child_count else word
    return "".join(map(piece, word.children if word.type == "concatenation" else [word]))
