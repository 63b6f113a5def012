"""Users' text stays text in a job script."""

import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mpicluster import MPICluster
from mpicluster.jobs import scripts

pytestmark = pytest.mark.usefixtures("no_site")

BASH = shutil.which("bash")
SPECIAL = st.sampled_from("'\"\\$`!*?~#;&|<>(){}[]= \t\r\n")
TEXTS = st.text(SPECIAL | st.characters(exclude_categories=["Cs"], exclude_characters="\0"))


def printed_by_bash(lines, words):
    script = f"{lines}\nprintf '%s\\0' {words}"
    done = subprocess.run([BASH], input=script.encode(), capture_output=True, check=True)
    return done.stdout.decode().split("\0")[:-1]


@settings(max_examples=40)
@given(st.lists(TEXTS, min_size=1, max_size=20))
@example(["", "$(echo no)", "a\n#SBATCH --mem=1", "~", "\\\n", "\x01\x7f"])
def test_bash_reads_any_quoted_text_as_that_one_word(texts):
    words = " ".join(map(scripts.quote, texts))
    assert "\n" not in words and "\r" not in words
    assert printed_by_bash("", words) == texts


def test_a_name_and_a_variable_stay_text_in_the_script():
    text = "$(echo no) `echo no` <b> {{ 1 }}"
    script = MPICluster.slurm(name=text, env={"MINE": f"{text}\n'"}, submit=False).job_script
    assert f'#SBATCH --job-name="{text}"\n' in script
    (export,) = [line for line in script.split("\n") if line.startswith("export MINE=")]
    assert printed_by_bash(export, '"$MINE"') == [f"{text}\n'"]
    subprocess.run([BASH, "-n"], input=script.encode(), check=True)
