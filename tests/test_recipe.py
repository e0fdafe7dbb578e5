import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from progressive_inpaint.training.recipe import BUILT_IN, parse_recipe, read_recipe

CUSTOM = """extends = "paper"  # größer
[generator]
levels = 4
merge = false
[stages.losses]
consistency = 0
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    return read_recipe(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_recipe_survives_being_saved_with_a_run(name):
    assert parse_recipe(read_recipe(name).model_dump(mode="json")) == read_recipe(name)


def test_changing_the_optimizer_kind_keeps_its_other_keys(tmp_path):
    actual = read(tmp_path, 'extends = "default"\noptimiser.kind = "adam"').optimiser
    assert actual == read_recipe("default").optimiser.model_copy(update={"kind": "adam"})


def test_changing_a_network_kind_drops_its_other_keys(tmp_path):
    assert read(tmp_path, 'extends = "smoke"\ngenerator.kind = "dmfn"').generator.blocks == 8


def test_a_stages_table_changes_fine_tuning_too_and_a_list_replaces_it(tmp_path):
    text = """extends = "default"
        stages = { batch = 2, losses.adversarial = 0 }
        fine_tune.steps = 7"""
    recipe = read(tmp_path, text)
    for stage in *recipe.stages, recipe.fine_tune:
        assert stage.batch == 2 and "adversarial" not in stage.get_loss_names()
    assert [stage.steps for stage in recipe.get_remaining_stages([])] == [7]
    text = """extends = "default"
        stages = [{steps = 5, crop = 64, batch = 1, rate = 0.1, losses.hole = 1}]"""
    assert [stage.steps for stage in read(tmp_path, text).get_remaining_stages([])] == [5]


def test_false_removes_an_optional_section_and_retouch_is_ignored(tmp_path):
    recipe = read(tmp_path, 'extends = "smoke"\nfinish = false\nretouch.steps = 3')
    assert recipe == read_recipe("smoke").replace_sections(finish=None)


def test_the_papers_switches(tmp_path):
    recipe = read(tmp_path, CUSTOM)
    assert (recipe.generator.levels, recipe.critic_config.levels) == (4, 4)
    assert not recipe.generator.merge
    assert (recipe.stages[0].losses["consistency"], recipe.stages[0].losses["style"]) == (0, 180)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert read(tmp_path, CUSTOM.replace("\n", "\r\n"), "utf-8-sig") == read(tmp_path, CUSTOM)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read(tmp_path, CUSTOM, encoding)


def test_paths_are_relative_to_the_recipe(tmp_path):
    recipe = read(tmp_path, 'extends = "smoke"\ndata.mask_folder = "masks"')
    assert recipe.data.mask_folder == str(tmp_path.resolve() / "masks")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sead = 1", "sead"),
        ("generator.level = 4", "level"),
        ("generator.levels = 9", "levels must be"),
        (
            "stages.crop = 100",
            r"stages\[0\].crop must be a multiple of 16 and at least 32, got 100",
        ),
        ("stages.rate = nan", "rate"),
        ("stages.rate = true", "rate"),
        ("stages.losses.hole = -1", "hole"),
        ("stages.losses.critic_matching = 1", "global-local"),
        ("critic.hints = true", "critic.hints must be false"),
        ("data.masks = { strokes = 0 }", "weight above 0"),
        (
            "generator = { widths = [1024, 1024, 1024, 1024], levels = 4, blocks = [9, 9, 9, 9] }",
            "limit",
        ),
        ("stages.losses.holle = 1", "losses.holle"),
        ("stages.losses.token_cosine = 1", "token_features"),
        ('stages.balanced = ["adversarial"]', "needs the cosine loss"),
        ("minutes = 0", "minutes"),
        ("seed = = 1", "line 2"),
    ],
)
def test_a_mistake_is_named_with_the_file(tmp_path, line, cause):
    with pytest.raises(ValueError, match=rf"mine\.toml.*{cause}"):
        read(tmp_path, f'extends = "paper"\n{line}')


def test_stages_follow_one_another_and_the_last_has_no_end():
    first = read_recipe("smoke").stages[0].model_copy(update={"steps": 10, "final_rate": 5e-4})
    last = first.model_copy(update={"batch": 2})
    recipe = read_recipe("smoke").replace_sections(stages=[first, last])
    assert [recipe.get_stage(step, 0) for step in (9, 10, 99)] == [
        (first, 0.9),
        (last, 0),
        (last, 1),
    ]
    assert [first.get_learning_rate(x) for x in (0, 0.5, 1)] == pytest.approx([1e-3, 7.5e-4, 5e-4])
    timed = recipe.replace_sections(minutes=1.5)  # batches of 4 and 2 share it as 60 s and 30 s
    assert [timed.get_stage(0, x) for x in (45, 67.5, 90)] == [
        (first, 0.75),
        (last, 0.25),
        (last, 1),
    ]


VALUES = [
    "0",
    "-1",
    "1e99",
    "inf",
    "true",
    '"x"',
    "[]",
    "[[1]]",
    "{}",
    "{ kind = [] }",
    "2027-01-01",
]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_fuzzed_recipes_are_read_or_refused_cleanly(tmp_path_factory, data):
    lines = BUILT_IN[data.draw(st.sampled_from(["smoke", "default"]))].read_text().splitlines()
    index = data.draw(st.integers(0, len(lines) - 1))
    key = data.draw(st.sampled_from([lines[index].split("=")[0].strip("[]"), "extends"]))
    lines[index] = data.draw(st.text() | st.sampled_from([f"{key} = {v}" for v in VALUES]))
    try:
        outcome = read(tmp_path_factory.getbasetemp(), "\n".join(lines)).steps > 0
    except ValueError as error:
        outcome = "mine.toml" in str(error)
    assert outcome
