"""The reader of shell scripts gives the words that bash gives, and runs nothing."""

import pytest

from moe_layers.options import ConfigError
from moe_recipes.check.shell.script import commands_of
from support.processes import run

AS_IN_BASH = [
    "train --a 1 \\\n  --b 'x y' \"\" --c=a\\ b#c # comment\n",
    'train --a "it\'s \\"$GIVEN\\"" \'$GIVEN\' \\$GIVEN 2>&1 >out.txt </dev/null',
    "true && train --a 1 2>&1 | cat; echo train --b >/dev/null",
    "A=2; B=$((A * (3 + $A) / 2)); train ${B}x $B ${C:-$A} ${C:=7} $C ${A:+yes} ${D:+no}",
    'A=(--a 1 # why\n "x y" \\\n --b)\nA+=(--c)\nE=()\ntrain "${A[@]}" ${A[@]} "${E[@]}" ${A[1]}',
    'A=(--a)\nA=("${A[@]}" --b)\nB="--c 1 \\\n --d"\nB+=" --e"\ntrain "${A[*]}" $B "$B"',
    'if [ "$GIVEN" = no ]; then A=1; elif [[ $GIVEN == y* ]]; then A=2; else A=3; fi\ntrain $A',
    'N=4\nif [ $N -gt 8 ] || [ -z "$N" ]\nthen\n if true; then A=1; fi\nelse A=2\nfi; train $A',
    'A=1; [ -n "$GIVEN" ] && A=2; [ ! "$GIVEN" ] && A=3; [ 1 = 2 ] || B=4; train $A $B',
    "CMD=\"train --a '1 2' \\\n --b $GIVEN\"; eval $CMD",
    'CMD="cd .;\ntrain --a $GIVEN"; bash <<EOF\n# it is a job\nbash -c "$CMD" | cat\nEOF\n',
    "export A=1 B='2 3'; unset A; declare -a C=(4); go() { train ${A} $B ${C[@]}; }; go",
    'big() { E=--a; }\nsmall()\n{\n E=""\n}\nfunction go { train $E $2 "$@"; }\nbig; go 1 "2 3"',
    'A=1; [ -z "$A" ] && { echo no; A=2; }; [ 1 = 2 ] || { B=3; C=4; }; train $A $B $C',
    "A=(--a 1 --b); A[1]=2; train ${A[@]}",
    "case $GIVEN in\n no) A=1;;\n maybe|y*) A=2\n ;;\n *) A=3;;\nesac; train $A",
    'case "$GIVEN" in no) A=1;; (*) case 1 in 1) A=4;; esac;; esac; train $A',
    "E=; if [[ -z $E && $GIVEN == no || 1 -lt 2 && 1 = 1 ]]; then A=1; else A=2; fi; train $A",
]


def words_of(script, **environment):
    commands = commands_of(script, environment)
    (command,) = [command for command in commands if "train" in command.words]
    return command.words[command.words.index("train") + 1 :], command


@pytest.mark.parametrize("script", AS_IN_BASH)
def test_the_words_are_those_of_bash(tmp_path, script):
    train = 'train() { printf "<%s>" "$@" >words; }; export -f train\n'
    run("bash", "-c", train + script, cwd=tmp_path, env={"GIVEN": "yes"})
    words, command = words_of(script, GIVEN="yes")
    assert "".join(f"<{word}>" for word in words) == (tmp_path / "words").read_text()
    assert command.doubts == []


def test_nothing_runs_and_what_is_unknown_stays_visible(tmp_path):
    made = tmp_path / "made"
    script = f"A=$(touch {made}); B=$1\n$(which train) $A `touch {made}` $B/x ${{C%.*}} >{made}"
    assert words_of(script)[0] == ["$(touch...)", "$(touch...)", "${1}/x", "${C%.*}"]
    assert not made.exists()


def test_a_program_sees_what_is_exported_or_put_in_front():
    _, command = words_of("A=1; export B=2; C=3; export C; D=4 env E=5 train", F="6")
    assert command.variables == {"B": "2", "C": "3", "D": "4", "E": "5", "F": "6"}


def test_an_undecided_branch_is_read_and_told_of_only_if_it_matters():
    script = """
        while [[ $# -gt 0 ]]; do case $1 in --a) OTHER=1 ;; --b|-b) shift ;; esac; done
        if grep -q x file; then A=(--one); else A+=(--two); fi
        train ${A[@]}
    """
    words, command = words_of(script)
    assert words == ["--one", "--two"]
    assert [doubt[:22] for doubt in command.doubts] == ["line 3: it cannot be t"]


@pytest.mark.parametrize(
    ("script", "doubt"),
    [
        ("train --a \\ \n --b 1", "line 1: the \\ must be"),
        ("train --a \\ # why\n --b 1", "line 1: the \\ must be"),
        ("train --a \\\n # --c \\\n --b 1", "line 3: the shell would end the command before it"),
        ("source more.sh\ntrain --a --b 1", "line 1: more.sh was not read"),
        ("train\n--a\n--b 1", "line 2: the shell would end the command before it"),
        ("```bash\n$ train --a --b 1 \\\n```", None),
    ],
)
def test_a_slip_loses_no_flag(script, doubt):
    words, command = words_of(script)
    assert words == ["--a", "--b", "1"]
    assert [one[: len(doubt)] for one in command.doubts] == ([doubt] if doubt else [])


@pytest.mark.parametrize("pattern", ["([0]*3+[1]*58)", "Et*2|(tt|)*5t|tmL", "M*E|M-E"])
def test_a_pattern_without_quotes_is_not_cut_off(pattern):
    words, command = words_of(f"train --a {pattern} --b|tee log")
    assert words == ["--a", pattern, "--b"]
    assert command.doubts == [f"line 1: {pattern} needs quotes"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('ls\ntrain "a', 'the " on line 2 is never closed'),
        ("A=(\n--a", r"the \( on line 1 is never closed"),
        ("A=x\n" + "A=$A$A\n" * 60, "grows to more than"),
        ("A=(x)\n" + 'A+=("${A[@]}")\n' * 60, "grows to more than"),
    ],
)
def test_a_script_that_cannot_be_read_is_refused(script, message):
    with pytest.raises(ConfigError, match=message):
        commands_of(script, {})
