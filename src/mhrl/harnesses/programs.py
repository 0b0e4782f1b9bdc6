"""What shell commands mean as actions."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, takewhile

from mhrl.episode import Action
from mhrl.harnesses.shell import MAX_DEPTH, Command, commands

_NAMES = {
    Action.EDIT: "patch, apply_patch, applypatch, git apply, git am, ed, ex",
    Action.WRITE: "touch",
    Action.TEST: "pytest, py.test, unittest, doctest, nose, nose2, nosetests, tox, nox, jest, vitest, mocha, "
    "rspec, phpunit, ctest, runtests.py, run_tests.py, runtests.sh, run_tests.sh, manage.py test, "
    "setup.py test, django test, django-admin test, make test, make check, go test, cargo test, npm test, "
    "yarn test, pnpm test, mvn test, gradle test, gradlew test",
    Action.RUN: "node, ruby, perl, php, java, javac, gcc, g++, clang, tsc, go, cargo, make, mvn, gradle, "
    "django-admin, sphinx-build, pylint, flake8, pyflakes, mypy, ruff, black, isort",
    Action.SEARCH: "grep, egrep, fgrep, rg, ag, ack, find, fd, locate, git grep, git ls-files",
    Action.INSPECT: "cat, head, tail, less, more, nl, tac, sed, awk, gawk, cut, wc, od, xxd, hexdump, jq, "
    "diff, cmp, ls, tree, stat, file, du",
    Action.VERSION_CONTROL: "git, hg, svn",
    Action.OTHER: "pip, pip3, ensurepip, venv, echo, printf, rm, mv, cp, mkdir, chmod",
}
_PROGRAMS = {name: action for action, names in _NAMES.items() for name in names.split(", ")}
"""By a command's first two words, or else its first."""
_WRAPPERS = {
    **dict.fromkeys(
        ["time", "nohup", "exec", "stdbuf", "npx", "poetry run", "pipenv run", "bundle exec"], ""
    ),
    "env": "-u -C",
    "sudo": "-u -g",
    "nice": "-n",
    "timeout": "-s -k",
    "xargs": "-I -n -P -L -d -a",
    "uv run": "--with --python -p",
    "conda run": "-n --name -p --prefix",
}
"""Programs that run the rest of their words, with those of their options that take a value."""
_PYTHON = re.compile(r"(i?python|pypy)[\d.]*|\$\{?PY\w*\}?")
_IN_PLACE = re.compile(r"-[\dEalnprsuwz]*i|--in-place")
_WRITES = re.compile(r"""\.write_(text|bytes)\(|(\.open\(|\bopen\(.{0,120}?[,=] ?)['"][wa][bt+]{0,2}['"]""")
_READS = re.compile(r"\.read(_text|_bytes|lines)?\(")
_OPTION = re.compile(r"-.|\d|\w+=")


def shell_actions(text: str, own: Mapping[str, Action] = {}, depth: int = 0) -> set[Action]:
    """`own` holds the commands that a harness adds to the shell."""
    found: set[Action] = set()
    upstream: set[Action] = set()
    for command in commands(text, depth):
        upstream = upstream if command.piped else set()
        upstream |= _actions(_unwrapped(command), own, upstream) - {Action.OTHER}
        found |= upstream
    return found


def _unwrapped(command: Command) -> Command:
    words, piped = deque(command.words), command.piped
    while words:
        first = words[0].rpartition("/")[2]
        name = first if first in _WRAPPERS else " ".join(islice(words, 2))
        if name not in _WRAPPERS:
            break
        piped = piped and name != "xargs"
        for _ in name.split():
            words.popleft()
        _drop_options(words, _WRAPPERS[name])
    return replace(command, words=tuple(words), piped=piped)


def _drop_options(words: deque[str], with_values: str) -> None:
    while words and _OPTION.match(words[0]):
        if words.popleft() in with_values.split() and words:
            words.popleft()


def _actions(command: Command, own: Mapping[str, Action], upstream: set[Action]) -> set[Action]:
    """`upstream` is what the commands before it in its pipeline did."""
    if not command.words or command.depth > MAX_DEPTH:
        return set()
    path, *arguments = command.words
    name = path.rpartition("/")[2]

    def inner(*words: str) -> set[Action]:
        return _actions(_unwrapped(Command(words, depth=command.depth + 1)), own, set())

    if action := _look_up(own, name, arguments):
        return {action}
    if name in ("sed", "perl", "awk", "gawk") and (
        any(map(_IN_PLACE.match, arguments)) or (command.output and name != "perl" and not command.piped)
    ):
        return {Action.EDIT}
    # Keeping the output of a test or a search in a file is still a test or a search.
    if name == "tee" and not upstream and not all(word.startswith(("-", "/dev/")) for word in arguments):
        return {Action.EDIT if "-a" in arguments else Action.WRITE}
    if name in ("echo", "printf", "cat", "head", "tail") and command.output and not upstream:
        return {Action.EDIT if command.output == ">>" else Action.WRITE}
    if name in ("bash", "sh", "zsh", "eval"):
        rest = [word for word in arguments if not word.startswith("-") and word != "pipefail"]
        if name == "eval" or any(re.fullmatch(r"-[a-z]*c", word) for word in arguments):
            return shell_actions(" ".join(rest if name == "eval" else rest[:1]), own, command.depth + 1)
        return _script(inner(*rest)) if rest else shell_actions(command.stdin or "", own, command.depth + 1)
    if _PYTHON.fullmatch(name) or name == "coverage":
        match _after_options(arguments[name == "coverage" :]):
            case ["-c", code, *_]:
                return {_inline(code)}
            case ["-m", *words]:
                return _script(inner(*words)) if "pip" not in words[:1] else set()
            case ["--version" | "-V"]:
                return set()
            case [] | ["-", *_]:
                return {_inline(command.stdin or "")}
            case words:
                return _script(inner(*words))
    if name == "find" and (start := next((n for n, word in enumerate(arguments, 1) if word == "-exec"), 0)):
        return {Action.SEARCH} | inner(*takewhile(lambda word: word not in (";", "+"), arguments[start:]))
    return _by_name(command, name, arguments, upstream)


def _by_name(command: Command, name: str, arguments: list[str], upstream: set[Action]) -> set[Action]:
    rest = deque(arguments)
    _drop_options(rest, "-C -c")
    action = _look_up(_PROGRAMS, name, [word for word in islice(rest, 2) if word != "run"])
    path = command.words[0]
    if action is None:
        if f"/{path}".endswith(("/bin/test", "/bin/doctest")) and not path.startswith(("/usr", "/bin")):
            return {Action.TEST}
        return {Action.RUN} if "/" in path and not path.startswith(("/usr", "/bin")) else set()
    if action in (Action.SEARCH, Action.INSPECT) and (command.piped or command.stdin is not None):
        # A filter trims what another command prints. Only a search through a file's text adds an action.
        return {action} if action is Action.SEARCH and upstream == {Action.INSPECT} else set()
    return {action}


def _look_up(table: Mapping[str, Action], name: str, arguments: list[str]) -> Action | None:
    return table.get(" ".join([name, *arguments[:1]])) or table.get(name)


def _after_options(arguments: list[str]) -> list[str]:
    rest = deque(arguments)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "-c", "-m", "-V", "--version"):
        if rest.popleft() in ("-W", "-X") and rest:
            rest.popleft()
    return list(rest)


def _script(actions: set[Action]) -> set[Action]:
    """What an interpreter is given is a test runner or a script, whatever other program has its name."""
    return {Action.TEST if Action.TEST in actions else Action.RUN}


def _inline(code: str) -> Action:
    """Models with no edit tool often edit through Python. Temporary files belong to an experiment."""
    if not _WRITES.search(code) or "tempfile" in code:
        return Action.RUN
    return Action.EDIT if _READS.search(code) else Action.WRITE
