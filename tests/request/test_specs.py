import json
import re
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from mpicluster import MPICluster
from mpicluster.errors import InvalidRequest
from mpicluster.request import spec
from mpicluster.request.frozen import SPEC_AS_TYPED, SPEC_RESOLVED

pytestmark = pytest.mark.usefixtures("no_site")

YAML = """\
system: slurm
name: café
account: 0123
walltime: 12:00:00
cpus_per_task: 4
memory: [16G, 32G]
idle_timeout:
job_extra: |
  module load a/b
  curl https://example.org //x
"""
KEYWORDS = {
    "name": "café",
    "account": "0123",
    "walltime": "12h",
    "cpus_per_task": 4,
    "memory": ["16G", "32G"],
    "idle_timeout": None,
    "job_extra": "module load a/b\ncurl https://example.org //x\n",
}
JSON = json.dumps({"system": "slurm", **KEYWORDS}, indent=2)


def save(content, name="ens-7/my.yaml"):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def request_of(path, **overrides):
    return MPICluster.from_spec(path, submit=False, **overrides)._record.request


def keywords_of(content):
    return spec.read(save(content)).keywords


def refusal(content, **overrides):
    path = save(content)
    with pytest.raises(InvalidRequest) as raised:
        request_of(path, **overrides)
    return str(raised.value).replace(str(path), "FILE")


SAVED_AS = {
    "plain.yaml": YAML,
    "byte-order-mark.yaml": YAML.encode("utf-8-sig"),
    "utf-16.yaml": YAML.encode("utf-16"),
    "crlf.yaml": YAML.replace("\n", "\r\n"),
    "cr.yaml": YAML.replace("\n", "\r"),
    "comments.yaml": "# mine\n\n" + YAML.replace(": 4", ": 4   # four"),
    "markers.yml": f"---\n{YAML}...\n",
    "indented.yaml": re.sub("(?m)^", "  ", YAML),
    "quoted-numbers.yaml": YAML.replace(": 4", ": '4'").replace("12:00:00", '"12:00:00"'),
    "float.yaml": YAML.replace(": 4", ": 4.0"),
    "hyphens.yaml": YAML.replace("_", "-"),
    "plain.json": JSON,
    "compact.json": json.dumps(json.loads(JSON), separators=(",", ":"), ensure_ascii=False),
    "tabs.json": JSON.replace("  ", "\t"),
    "escaped-slashes.json": JSON.replace("/", "\\/"),
    "trailing-comma.json": JSON.replace("\n}", ",\n}"),
    "comments.json": "// mine\n" + JSON.replace(": 4,", ': 4, // "four'),
    "windows.json": JSON.replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_spec_is_read_as_people_save_it(name):
    expected = MPICluster.slurm(submit=False, **KEYWORDS)._record.request
    assert request_of(save(SAVED_AS[name], name)) == expected


def test_json_escapes_beyond_the_first_plane_are_joined():
    assert keywords_of(json.dumps({"name": "\U0001f30d"})) == {"name": "\U0001f30d"}


def test_the_example_in_the_manual_is_a_valid_spec():
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/specs.md").read_text(), re.DOTALL)[1]
    wanted = request_of(save(example))
    assert (wanted.name, list(wanted.pools)) == ("ens-ens-7", ["simulate", "post"])
    assert wanted.pools["simulate"].rung(0).walltime == 12 * 3600


def test_keywords_override_the_spec_and_no_system_is_local():
    assert request_of(save(YAML), name="other").name == "other"
    assert request_of(save("nworkers: 2")).system == "local"


def test_anchors_merge_and_own_keys_win():
    pools = "pools:\n a: &a {gpus: 1, queue: x}\n b: &b {gpus: 2}\n c: {queue: y, <<: [*b, *a]}"
    assert keywords_of(pools)["pools"]["c"] == {"gpus": "2", "queue": "y"}


def test_paths_are_relative_to_the_spec_and_names_that_look_like_keywords_are_left_alone(folder):
    text = "workdir: runs\npython: venv/bin/python\nenv: {workdir: a, template: '{{ dir }}'}\n"
    assert keywords_of(text + "pools: {env: {cpus-per-task: 1, python: python3}, a-b: }") == {
        "workdir": str(folder / "ens-7/runs"),
        "python": str(folder / "ens-7/venv/bin/python"),
        "env": {"workdir": "a", "template": "ens-7"},
        "pools": {"env": {"cpus_per_task": "1", "python": "python3"}, "a-b": None},
    }


def test_a_link_to_a_common_spec_takes_the_name_of_its_own_folder():
    common = save("name: '{{ dir }}'")
    Path("warm").mkdir()
    Path("warm/my.yaml").symlink_to(common)
    assert request_of("warm/../warm/my.yaml").name == "warm"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name: a\nmemroy: 1G", "FILE:2: unknown keyword memroy; did you mean memory?"),
        ("name: a\ncpus-per-task: x", "FILE:2: cpus_per_task: must be a whole number"),
        ("name: a\nmemory: 16", "FILE:2: memory: '16' is not an amount"),
        ("name: a\ncores: 4", "FILE:2: cores is not our keyword: use cpus_per_task"),
        ("name: a\nsystem: sge", "FILE:2: system: 'sge' is not one of flux, gridengine"),
        ("name: a\nworkdir: $NOWHERE/run", "FILE:2: workdir: $NOWHERE is not set on this host"),
        ("slurm_extra: [#SBATCH -q a]\ngpus: 1", "quote a value that starts with #"),
        ("jobqueue:\n slurm: {cores: 4}", "FILE:1: this is dask-jobqueue's configuration"),
        ("description: {name: a}\nbatch:\n type: slurm", "FILE:2: this is a Merlin"),
        ("distributed: {worker: {}}", "FILE:1: this is Dask's configuration"),
        ("system: slrum", "did you mean slurm?"),
        ("slurm_extra: -x\nsytem: slurm", "FILE:2: unknown keyword sytem; did you mean system?"),
        ("slurm_extra: -x", "FILE:1: slurm_extra is for system slurm, and this is local"),
        ("system: slurm\nslurm_extra: ls", "FILE:2: slurm_extra: 'ls' is not a directive"),
        ("pools:\n a:\n  gpu: 1", "FILE:3: pools.a: unknown keyword gpu; did you mean gpus?"),
        ("pools:\n a:\n  gpus: x", "FILE:3: pools.a.gpus: 'x' is not a number"),
        ("name: a\nprocesses: 4\npools: {a: {cpus_per_task: 2}}", "FILE:2: processes=4 cannot"),
        (
            "head_options:\n qeue: a",
            "FILE:2: head_options: unknown keyword qeue; did you mean queue",
        ),
        ("head-options:\n memory: 1", "FILE:2: head_options.memory: '1' is not"),
        ("tasks_max: 1\ntasks-max: 2", "FILE:2: tasks_max is already set on line 1"),
        ("job_extra:\n - echo a: b", "in YAML, quote a line with ': '"),
        ("name: {{ dir }}", "FILE:1: name: a key must be plain text; quote a value"),
        ("name: {{ dir }}-a", "quote a value that starts with {{"),
        ("name: \u201cmine\u201d", "FILE:1: name: use straight quotes"),
        ("name: a\nsystem:\xa0slurm\ngpus: 1", "no-break space"),
        ("env:\n\tA: 1", "use spaces, not tabs"),
        ("```yaml\nname: a\n```", "remove the lines with ```"),
        ('name: "a\ngpus: 1\n', "from line 1"),
        ("name: a\n---\nname: b", "FILE:2: not valid YAML: expected a single document"),
        ("name: a\ngpus: \x1b", "FILE:2: holds the control character U+001B"),
        ("gpus: 1\nname: café".encode("latin-1"), "FILE:2: not UTF-8 text"),
        ("# nothing", "FILE: the spec is empty"),
        ("- name: a", "FILE:1: a spec is a mapping"),
        ("name: !!python/name:os.getcwd a", "FILE:1: the tag"),
    ],
)
def test_a_mistake_gives_the_file_the_line_and_the_cause(text, words):
    message = refusal(text)
    assert message.startswith("FILE:") and words in message


def test_a_wrong_override_is_not_blamed_on_the_spec():
    assert refusal("memory: 1G", memory=2).startswith("memory: 2 is not")


@pytest.mark.parametrize(("path", "words"), [("absent.yaml", "No such file"), (".", "not a spec")])
def test_what_is_no_file_is_refused(path, words):
    with pytest.raises(InvalidRequest, match=words):
        spec.read(path)


@given(st.text("ab:-[]{}&*<!|>'\"#%?, \t\n\r\x85\u2028", max_size=16))
def test_any_text_is_read_or_refused_with_its_file(text):
    path = save(text)
    try:
        assert isinstance(spec.read(path).keywords, dict)
    except InvalidRequest as error:
        assert str(error).startswith(f"{path}:")


# Templates


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ env.WHO }}-{{ dir | upper }}", "me-ENS-7"),
        ("{{ env.NOBODY | default('x') }}{{ env.get('NOBODY', 'y') }}", "xy"),
        ("{{ dir.split('-')[1] | int * 2 }}", "14"),
        ("{% if env.NOBODY is defined %}a{% else %}b{% endif %}", "b"),
        ("{% raw %}{{.Id}}{% endraw %} ${#list[@]}", "{{.Id}} ${#list[@]}"),
    ],
)
def test_values_are_templates_of_the_folder_and_the_environment(template, text, monkeypatch):
    monkeypatch.setenv("WHO", "me")
    assert keywords_of(json.dumps({"name": template})) == {"name": text}


def test_what_a_template_gives_stays_one_value(monkeypatch):
    monkeypatch.setenv("WHO", "{{ dir }}\ngpus: 8")
    assert keywords_of("job_extra: '{{ env.WHO }}'") == {"job_extra": "{{ dir }}\ngpus: 8"}


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ dri }}", "dri is undefined; did you mean dir?"),
        ("{{ env.NOBODY }}", "the environment lacks 'NOBODY'"),
        ("{{ env.get('NOBODY') }}", "give env.get a default"),
        ("{{ dir", "unexpected end of template"),
        ("{{ dir.__class__ }}", "unsafe"),
        ("{{ env.clear() }}", "unsafe"),
        ("{{ dir * 99999 }}", "limit of 65536 characters"),
        ("{% for n in range(99999) %}{{ dir }}{% endfor %}", "limit of 65536 characters"),
        ("{{ " + "(" * 999 + "dir" + ")" * 999 + " }}", "recursion"),
    ],
    ids=lambda text: text[:30],
)
def test_templates_are_sandboxed_and_their_mistakes_are_cited(template, words):
    message = refusal(f"gpus: 1\nname: {json.dumps(template)}")
    assert message.startswith("FILE:2: name: in the template: ") and words in message


# Limits

ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 30)}]\n" for n in range(7)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (spec.MAX_BYTES + 1), "limit of 256 KiB"),
        ("tags: " + "[" * 10_000, "limit of 10 levels"),
        ("tags: &a [*a]", "limit of 10 levels"),
        (ALIASES, "limit of 10000 values"),
        (f"name: &a {'x' * 50_000}\ntags: [{'*a, ' * 30}]", "1 MiB expanded"),
        (json.dumps({"tags": [f"{n}" + "{{ dir }}" * 200 for n in range(3)]}), "500 operations"),
    ],
    ids=["size", "nesting", "cycle", "aliases", "expansion", "operations"],
)
def test_a_spec_past_a_limit_is_refused(text, words):
    assert words in refusal(text)


# The copies in a workdir


def resolved_copy(path, **overrides):
    read = spec.read(path)
    documents = read.documents(read.keywords | overrides, read.system)
    assert documents[SPEC_AS_TYPED] == path.read_bytes()
    return save(documents[SPEC_RESOLVED], f"elsewhere/{SPEC_RESOLVED}")


def test_the_resolved_copy_asks_for_the_same_from_any_folder_and_environment(monkeypatch):
    template = '{% extends system_template %}{% block job_extra %}{{ "a" }}\n{% endblock %}'
    path = save(
        f"{YAML}tags: ['{{{{ dir }}}}', '{{{{ env.WHO }}}}', 'null']\n"
        f"pools: {{a: {{template: {json.dumps(template)}}}, b: }}"
    )
    overrides = {"gpus": np.arange(2), "grace": timedelta(hours=1), "nworkers": np.float64(2)}
    overrides |= {"tls": False, "env": {"A": True}, "template": Path("tasks.py")}
    monkeypatch.setenv("WHO", "me")
    wanted, copy = request_of(path, **overrides), resolved_copy(path, **overrides)
    monkeypatch.delenv("WHO")
    assert request_of(copy) == wanted
    assert wanted.tags == ("ens-7", "me", "null")


@given(st.text("{}%#-a:'\" \t\r\n\x85é", max_size=10))
def test_any_text_reads_back_from_the_resolved_copy(text):
    copy = resolved_copy(save("system: slurm"), job_extra=[text])
    assert spec.read(copy).keywords == {"job_extra": [text]}
