"""What shell commands mean. Expected labels follow the definitions in docs/actions.md."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mhrl.episode import Action
from mhrl.harnesses.programs import shell_actions
from mhrl.harnesses.shell import commands

CASES = {
    "": [
        "",
        "cd /repo && pwd",
        "# pytest",
        "echo 'rm -rf x; pytest > log'",
        "echo failed >&2; echo x > /dev/null; echo x | tee /dev/stderr",
        "rm a.py; mkdir b; pip install pytest",
        "python -m pip install -e . | tail -3; python --version",
        "test -f a && /usr/bin/test -f b",
    ],
    "edit": [
        "sed -i.bak 's/a/b/' f.py",
        "sed -E -e 's/a/b/' --in-place f.py",
        "perl -0777 -pi -e 's/a/b/' f.py",
        "awk 'NR != 3' f.py > new && mv new f.py",
        "echo x >> f.py",
        "echo x | sudo tee -a f.py",
        "git -C /repo apply <<'END'\n+pytest\nEND",
        "cat <<'END' | patch -p1\n+x\nEND",
        "python - <<'END'\ntext = open('f').read()\nopen('f', 'w').write(text)\nEND",
        "python3 -c \"p.write_text(p.read_text().replace('a', 'b'))\"",
    ],
    "write": [
        "cat > f.py <<'END'\npytest\n$(grep a b)\nEND",
        "cat > f.py <<'EOF'\n  EOFError\ngit = 1\nEOF",
        "cat <<END >f.py\nx\nEND",
        "cat <<END | tee f.py\nx\nEND",
        "cd a && { echo x; echo y; } > f.py",
        "printf x 1>f.py 2>&1",
        "python <<< \"open('f', mode='w').write('x')\"",
    ],
    "test": [
        "cd /repo && python -m pytest -x 2>&1 | grep FAILED | head",
        "pytest | tee log",
        "pytest > log; echo done",
        "A=1 env -u B C=2 timeout -s KILL 60 /opt/env/bin/python3.9 -W error -m unittest",
        "conda run -n env bash -lc 'cd a; tox -e py'",
        "./tests/runtests.py --parallel 1 forms",
        "python manage.py test",
        "bin/test sympy/core",
        "coverage run -m pytest",
        "npm run test",
        "for n in 1 2; do (time pytest) || break; done",
        "bash <<END\npytest\nEND",
        'eval "py"test',
    ],
    "run": [
        "python test_it.py",
        "./reproduce.sh",
        "bash reproduce.sh",
        "python -m http.server",
        "python -c \"print(open('a').read())\"",
        "python - <<'END'\nimport tempfile\nopen(tempfile.mktemp(), 'w')\nEND",
        "perl -Mstrict a.pl",
    ],
    "search": [
        "grep -rn 'a > b' . 2>errors | sort | head -5",
        "find . -name '*.py' | xargs -I {} grep -l x {} | wc -l",
        "git grep x || true",
        'echo "$(rg x)"',
    ],
    "inspect": ["nl -ba f.py | sed -n '1,9p'", "ls -la", "sed -n '/-i/p' f.py", "cat f.py && echo x >&2"],
    "version_control": ["git --no-pager log | grep fix", "git diff > a.patch", "git commit -m 'run pytest'"],
    "edit search": ["find . -name '*.py' -exec sed -i s/a/b/ {} \\;", "grep -l a * | xargs sed -i s/a/b/"],
    "write test": ["cat > f.py <<py\nx\npy\npytest"],
    "write run": ["cat > f.py <<'END' && python f.py\nx\nEND", "cat > f.py <<END\nx\nEND\npython f.py"],
    "search inspect": ["cat f.py | grep x", "if grep -q x f; then cat f; fi", "head $(find . -name f)"],
    "inspect version_control": ["cat f.py && git diff > a.patch", "diff <(git show HEAD:f) f"],
}
PIECES = [
    *"\n\0\ud800\U0010ffff'\"`\\(){}[]|&;<>$#= ",
    *("<<A", "\nA\n", "$(", "${", "$((", "a=(", "{1..", "<<<", ">>", "if ", "case ", "for ", " -c ", " -m "),
    *("bash ", "python ", "eval ", "xargs ", "find -exec ", "git ", "sed ", "tee ", "uv run ", "open("),
]


@pytest.mark.parametrize(("text", "labels"), [(text, key) for key, texts in CASES.items() for text in texts])
def test_a_command_gets_the_labels_of_what_it_would_run(text, labels):
    assert shell_actions(text) == set(labels.split())


def test_a_redirection_belongs_to_the_last_command_of_a_chain():
    read = [(*command.words, command.piped, command.output) for command in commands("a 'b c' && d | e >> f")]
    assert read == [("a", "b c", False, ""), ("d", False, ""), ("e", True, ">>")]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=40).map("".join))
def test_any_text_is_read_and_never_submits(text):
    assert shell_actions(text) <= set(Action) - {Action.SUBMIT, Action.OTHER}


@pytest.mark.parametrize(
    "piece",
    [
        *("a|", "a=(", ")", "<<", "(", "$(", '"$(a ', "a && ", "\0", "\ud800", "{\U0010ffff", "<<A ", "a\n"),
        *("env ", "eval ", "bash ", "python -m ", "find -exec ", "bash -c '))))))))' ;"),
    ],
    ids=ascii,
)
def test_a_megabyte_of_repetition_is_quick_and_keeps_what_came_before(piece):
    start = time.process_time()
    assert Action.TEST in shell_actions("pytest\n" + piece * (1_000_000 // len(piece)))
    assert time.process_time() - start < 5


@pytest.mark.parametrize(("opening", "closing"), [("(", " )"), ("{ ", "; }"), ("if a; then ", "; fi")])
def test_nesting_deeper_than_pythons_stack_is_read(opening, closing):
    assert shell_actions(f"{opening} " * 1100 + "pytest" + closing * 1100) == {Action.TEST}


@pytest.mark.parametrize("line", ["open(" * 200, "x = 'a | b'"], ids=["opens", "code"])
def test_the_command_after_a_megabyte_of_here_document_is_read(line):
    body = f"{line}\n" * (1_000_000 // len(line))
    assert shell_actions(f"python - <<'END'\n{body}END\npytest") == {Action.RUN, Action.TEST}
