import json
import re
from contextlib import suppress

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, cli, cli_json, write

from sparkbuild.errors import RecipeError, UsageError
from sparkbuild.recipe import catalog
from sparkbuild.recipe.loader import load_recipe
from sparkbuild.recipe.model import Build, json_schema

CLEAN = """\
extends: qwen35-122b
description: Café, naïve
build:
  revision: 2
  mods:
    - no-usage-stats
serve:
  args:
    max-model-len: 16384
    speculative-config: {num_speculative_tokens: 2}
  env:
    NCCL_DEBUG: INFO
"""


@pytest.fixture
def load(tmp_path):
    return lambda text, **options: load_recipe(str(write(tmp_path / "r.yaml", text)), **options)


@pytest.fixture
def mistakes(load):
    def find(text):
        with pytest.raises(RecipeError) as raised:
            load(text, check_serving=True)
        return raised.value.problems

    return find


def args(text):
    return f"extends: qwen35-122b\nserve:\n  args:\n    {text}\n"


@pytest.mark.parametrize("name", catalog.shipped())
def test_shipped_recipes_are_clean_and_fit_the_schema(name):
    locked = load_recipe(name, check_serving=True).locked[1].pins.vllm
    assert locked == {"vllm-0.22": "0.22.1", "vllm-0.36": "0.36.0"}.get(name, "0.34.0")
    jsonschema.validate(yaml.safe_load(catalog.shipped()[name].read_text()), json_schema())


@pytest.mark.parametrize("wrong", [{"bulid": {}}, {"build": {"arch": "sm_121"}}, {"serve": []}])
def test_the_schema_refuses_what_the_loader_refuses(wrong):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, json_schema())


def test_recipes_lists_models_and_nodes_without_an_engine(no_engine):
    listed = {row["name"]: (row["nodes"], row["built"]) for row in cli_json("recipes")}
    nodes = {
        "gemma4-26b": 1,
        "glm47-4x": 4,
        "qwen35-122b": 1,
        "qwen35-122b-2x": 2,
        "qwen35-397b": 4,
    }
    stacks = dict.fromkeys(["vllm-0.22", "vllm-0.34", "vllm-0.36"])
    expected = {name: (count, None) for name, count in {**nodes, **stacks}.items()}
    assert expected.items() <= listed.items()


def test_maps_merge_lists_replace_and_null_removes(load):
    settings = load("""
        extends: qwen35-122b
        build: {patches: [cutlass/sm120-k64]}
        serve:
          args:
            max_model_len: 100
            speculative-config: {num_speculative_tokens: 2}
            reasoning-parser: null
        """).settings
    assert settings.build.patches == ["cutlass/sm120-k64"]
    assert settings.serve.args["max-model-len"] == 100
    assert settings.serve.args["speculative-config"] == {
        "method": "mtp",
        "num_speculative_tokens": 2,
        "moe_backend": "triton",
    }
    assert not {"reasoning-parser", "max_model_len"} & set(settings.serve.args)


def test_text_is_never_reinterpreted(load):
    settings = load("""
        extends: vllm-0.34
        build: {vllm: 0.30, cuda: 13.0, packages: {Some_Package: 1.10}}
        serve:
          args: {revision: 0123456, served-model-name: [1.10, off], seed: 7, code-revision: 12e34}
          env: {A: off, B: 010, C: true, D: $HOME}
        """).settings
    assert (settings.build.vllm, settings.build.cuda) == ("0.30", "13.0")
    assert settings.build.packages == {"some-package": "1.10"}
    assert list(settings.serve.args.values()) == ["0123456", ["1.10", "off"], 7, "12e34"]
    assert settings.serve.env == {"A": "off", "B": "010", "C": "true", "D": "$HOME"}


def test_paths_are_relative_to_the_file_that_names_them(tmp_path):
    write(tmp_path / "team/fix/run.sh", "true")
    write(tmp_path / "team/base.yaml", "extends: vllm-0.34\nmodel: ./m\nbuild: {mods: [fix]}")
    child = write(tmp_path / "me/qwen35-122b.yaml", "extends: ../team/base.yaml")
    recipe = load_recipe(str(child))
    assert [mod.name for mod in recipe.mods] == ["fix"]
    assert recipe.settings.model == str(tmp_path / "team/m")


def test_a_file_may_extend_the_shipped_recipe_of_its_own_name(tmp_path):
    own = write(tmp_path / "gemma4-26b.yaml", "extends: gemma4-26b")
    assert load_recipe(str(own)).settings.model.startswith("RedHatAI/")


def test_anchors_and_merge_keys_work(load):
    env = load("""
        extends: vllm-0.34
        serve:
          args: {hf-overrides: &shared {A: one, B: two}}
          env: {<<: *shared, B: three}
        """).settings.serve.env
    assert env == {"A": "one", "B": "three"}


def test_all_mistakes_come_at_once_with_line_text_and_suggestion(tmp_path):
    recipe = write(
        tmp_path / "r.yaml",
        """
        extends: qwen35-122b
        defualts:
        build:
          arch: sm_121
          mods: [no-usage-stat]
          revision: one
        serve:
          args:
            enable-prefx-caching: true
            gpu-memory-utilization: 8
            max-num-seqs: 4
            max-num-seqs: 5
          env:
            VLLM_USE_FLASHINFER_MOE_FP4: 1
        """,
    )
    problems = cli_json("check", "-r", recipe, expect=2)["problems"]
    assert [problem["line"] for problem in problems] == [2, 4, 5, 6, 9, 10, 12, 14]
    lines = recipe.read_text().splitlines()
    assert all(p["text"] == lines[p["line"] - 1] and p["suggestion"] for p in problems)
    shown = cli("check", "-r", recipe, expect=2).stderr
    assert f"{recipe}:9:5: vLLM 0.34.0 has no flag --enable-prefx-caching" in shown
    for suggestion in ("mean enable-prefix-caching?", "Write sm_121f.", "mean no-usage-stats?"):
        assert suggestion in shown


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        (args("max-model-len: {max_modle_len}"), 4, "placeholders"),
        (args("served-model-name: {model}"), 4, "placeholders"),
        (args("max-model-len: 32,768"), 4, "takes a count"),
        (args(f"max-model-len: {'9' * 400}"), 4, "takes a count"),
        (args(f"max-num-seqs: {'9' * 400}"), 4, "too large"),
        (args("max-num-seqs: 4.5"), 4, "whole number"),
        (args("""speculative-config: '{"method": "mtp"'"""), 4, "not valid JSON"),
        (args("speculative-config: {\u201cmethod\u201d: \u201cmtp\u201d}"), 4, "curly quotes"),
        (args("enforce-eager: yes"), 4, "true or false"),
        (args("enforce-eager:"), 4, "true makes a bare flag"),
        (args("dtype: bflaot16"), 4, "Did you mean bfloat16"),
        (args("dtype: true"), 4, "takes a value"),
        (args("tp: 2"), 4, "Write tensor-parallel-size"),
        (args("tensor-parallel-size: 0"), 4, "1 or more"),
        (args("disable-prefix-caching: true"), 4, "enable-prefix-caching: false"),
        (args("speculative-confg: null"), 4, "no inherited one"),
        (args("max_num_seqs: 1\n    max-num-seqs: 2"), 5, "given twice"),
        (args("# all commented out"), 3, "Delete the line to inherit"),
        (args('chat-template: "open\n    seed: 1'), 4, "quoted scalar"),
        ("extends: qwen35-122b\nbuild:\n\trevision: 1", 3, "not tabs"),
        ("extends: qwen35-122b\narch: sm_120f", 2, "belongs under build"),
        ("extends: qwen35-122b\nserve:\n  max-model-len: 1", 3, "under serve.args"),
        ("extends: qwen35-122b\nserve: {env: {A B: 1}}", 2, "variable's name"),
        ("extends: qwen35-122b\nmodel: --trust-remote-code", 2, "model's name"),
        ("extends: qwen35-122b\nbuild: {mods: fix}", 2, "must be a list"),
        ("extends: qwen35-122b\nbuild: {arch: 12.1a}", 2, "Write sm_121a"),
        ("extends: qwen35-122b\nbuild: {strategy: sauce}", 2, "'overlay'"),
        ("extends: qwen35-122b\nbuild: {vllm: {git: x, url: y}}", 2, "one of git, url and path"),
        ("extends: qwen35-122b\nbuild: {vllm: latest}", 2, "not a version"),
        ('extends: qwen35-122b\nbuild: {base: "a\\nRUN x"}', 2, "image's name"),
        ("extends: vllm-0.34\nbuild:\n  patches: [vllm/sm12x-grouped-fp8]", 3, "requires cutlass/"),
        ("extends: vllm-0.34\nbuild:\n  patches: [cutlass/sm120-k46]", 3, "cutlass/sm120-k64?"),
        ("extends: qwen35-122", 1, "Did you mean qwen35-122b"),
        ("extends: [a, b]", 1, "one recipe"),
        ("model: a/b", 1, "extends: vllm-0.34"),
        ("extends: vllm-0.34\n---\nmodel: a/b", 3, "second document"),
        ("model: !!python/name:os.system x", 1, "no YAML tags"),
        ("a: &a [*a]", 1, "not defined above"),
        ("```yaml\nextends: vllm-0.34\n```", 1, "code fence"),
        ("", 1, "map of keys"),
    ],
)
def test_a_mistake_is_named_on_its_line(mistakes, text, line, said):
    [problem] = mistakes(text)
    assert problem.line == line
    assert said in f"{problem.message} {problem.suggestion}"


def test_a_mistake_in_a_parent_names_the_parent(tmp_path, mistakes):
    parent = write(tmp_path / "parent.yaml", "extends: vllm-0.34\n\nmodle: a/b")
    [problem] = mistakes("extends: parent")
    assert (problem.file, problem.line) == (str(parent), 3)


def test_a_cycle_is_spelt_out(tmp_path, mistakes):
    write(tmp_path / "other.yaml", "extends: r.yaml")
    assert "r.yaml -> other.yaml -> r.yaml" in mistakes("extends: other")[0].message


def test_an_alias_bomb_is_refused(mistakes):
    levels = (f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(20))
    assert "aliases expanded" in mistakes("\n".join(["l0: &l0 [x]", *levels]))[0].message


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 900,
        "l0: &l0 []\n" + "".join(f"l{n + 1}: &l{n + 1} [*l{n}]\n" for n in range(99)),
    ],
    ids=["brackets", "aliases"],
)
def test_deep_nesting_is_refused(mistakes, text):
    assert "nested over 32 deep" in mistakes(text)[0].message


def test_a_recipe_over_a_mebibyte_is_refused(load):
    with pytest.raises(UsageError, match="larger than 1 MiB"):
        load(CLEAN + "#" * (1 << 20))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("  ", "\xa0 ").encode(),
        CLEAN.replace("\n", "  \n\n").encode(),
        f"---\n{CLEAN}---\n".encode(),
        CLEAN.replace("max-model", "--max_model").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "no-break spaces", "blanks", "markers", "dashes"],
)
def test_files_as_people_save_them(tmp_path, load, saved):
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert load_recipe(str(tmp_path / "saved.yaml"), True).settings == load(CLEAN).settings


def test_an_unknown_encoding_is_named_with_its_line(tmp_path):
    (tmp_path / "r.yaml").write_bytes(CLEAN.encode("cp1252"))
    assert re.search(
        r"r.yaml:2:(?s:.*)Save it as UTF-8",
        cli("check", "-r", tmp_path / "r.yaml", expect=2).stderr,
    )


def test_an_unknown_name_gets_a_suggestion(tmp_path):
    assert "Did you mean gemma4-26b?" in cli("check", "-r", "gemma-26b", expect=2).stderr
    write(tmp_path / "mine.yaml", CLEAN)
    assert "./mine.yaml" in cli("check", "-r", "mine", expect=2, cwd=tmp_path).stderr


def test_every_example_in_the_docs_is_a_valid_recipe(tmp_path, load):
    """Other YAML there, such as a Compose file, is fenced as yml."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    examples = [b for page in pages for b in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    assert examples
    for example in examples:
        assert load(example, check_serving=True).settings.build.vllm


KEYS = st.sampled_from([*Build.model_fields, "args", "env", "dtype", "speculative-config"])
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.text(max_size=3), inner, max_size=4)
    ),
    max_leaves=8,
)


@given(build=TREES, serve=TREES, arguments=TREES)
def test_any_tree_loads_or_is_explained(load, build, serve, arguments):
    for data in ({"build": build, "serve": serve}, {"serve": {"args": arguments}}):
        try:
            recipe = load(yaml.safe_dump({"extends": "qwen35-122b", **data}), check_serving=True)
        except RecipeError as error:
            assert all(problem.suggestion and problem.line for problem in error.problems)
        else:
            assert recipe.settings.model == "Sehyo/Qwen3.5-122B-A10B-NVFP4"


@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 5),
    st.binary(max_size=4) | st.sampled_from([bytes([c]) for c in b"[]{}:&*!|>'\"#%-?\t\n\0"]),
)
def test_damaged_text_raises_only_our_errors(tmp_path, start, length, noise):
    text = CLEAN.encode()
    (tmp_path / "r.yaml").write_bytes(text[:start] + noise + text[start + length :])
    with suppress(UsageError):
        assert load_recipe(str(tmp_path / "r.yaml"), True).settings.build.vllm == "0.34.0"


@given(st.text())
def test_quoted_text_survives_unchanged(load, text):
    data = {"extends": "vllm-0.34", "serve": {"args": {"chat-template": text}, "env": {"A": text}}}
    dumped = yaml.safe_dump(data, default_style='"')
    loaded = load(dumped).settings.serve.model_dump(include={"args", "env"})
    assert loaded == json.loads(json.dumps(data["serve"]))
