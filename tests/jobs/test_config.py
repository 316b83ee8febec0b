"""Settings as people write them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts import write_settings_table
from tribes_jax import envs
from tribes_jax.config.presets import describe_preset, load_config, override, preset_files, stored_config
from tribes_jax.config.resume import changes
from tribes_jax.config.schema import Config
from tribes_jax.config.values import options, show
from tribes_jax.errors import InputError

TOML = """\
# café
updates = 1000

[rollout]
group_size = 4

[optim]
lr = 0.001
remat = true

[lora]
targets = ["q_proj", "v_proj"]
"""
VALUES = {
    "updates": 1000,
    "rollout.group_size": 4,
    "optim.lr": 0.001,
    "optim.remat": True,
    "lora.targets": ("q_proj", "v_proj"),
}
EXPECTED = Config().flat() | VALUES
JSON = json.dumps(override(Config(), VALUES).to_json(), indent=2)


def load(folder, text, name="settings.toml", **overrides):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(folder / name, overrides)


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_any_encoding_and_line_ending(tmp_path, text, newline, encoding):
    assert load(tmp_path, text.replace("\n", newline).encode(encoding), "settings.txt").flat() == EXPECTED


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("1000", "1e3"),
        ("1000", '" 1000 "'),
        ("1000", '"1E3"'),
        ("1000", "1_000.0"),
        ("0.001", '"1e-3"'),
        ("[rollout]\ngroup_size", "[Rollout]\nGROUP-SIZE"),
        ("true", '"Yes"'),
        ("true", "True"),
        ("updates = ", "updates\N{NO-BREAK SPACE}= "),
        ('["q_proj", "v_proj"]', '"Q-PROJ, v_proj"'),
    ],
)
def test_other_spellings(tmp_path, usual, other):
    config = load(tmp_path, TOML.replace(usual, other))
    assert config.flat() == EXPECTED and type(config.updates) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[optim]\nlrr = 1", "no setting 'optim.lrr'. Did you mean 'optim.lr'?"),
        ("lr = 1", "Did you mean 'optim.lr'?"),
        ("[rolout]\nworlds = 2", "Did you mean 'rollout.worlds'?"),
        ("updates = 1.5", "updates is 1.5; it must be a whole number from 0 to 10000000"),
        ("updates = true", "must be a whole number"),
        ('updates = "1e999999999"', "must be a whole number"),
        ('updates = "1,000"', "without a comma"),
        ("[optim]\nlr = nan", "must be a number from 0 to 1"),
        ("[optim]\nremat = 2", "true or false"),
        ('[agent]\nlayout = "row"', "choose from shared, kev"),
        ('[env]\nname = "chess"', "choose from tribes"),
        ("[lora]\ntargets = []", "is empty"),
        ("[rollout]\nworlds = 3", "must be a multiple of"),
        ("seed = 1\nSeed = 2", "sets 'seed' twice"),
        ('{"seed": 1, "seed": 2}', "sets 'seed' twice"),
        ('{"seed": null}', "seed is empty"),
        ('{"seed": 1,}', "not valid JSON"),
        (" \n", "is empty"),
        ("seed: 1", "not valid TOML"),
        ("format_version = 99", "Upgrade tribes-jax"),
        ('extends = "settings.toml"', "extends itself"),
        ('extends = "tribes-tini"', "The nearest preset is tribes-tiny"),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
        pytest.param('{"a":' * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_mistake_gets_one_line_with_its_cure(tmp_path, text, message):
    with pytest.raises(InputError) as error:
        load(tmp_path, text)
    assert message in str(error.value) and "\n" not in str(error.value)


def test_a_file_extends_a_file_that_extends_a_preset_and_flags_win(tmp_path):
    (tmp_path / "parent.json").write_text('{"extends": "Tribes_Tiny", "seed": 1, "lora.rank": 2}')
    config = load(tmp_path, 'extends = "parent.json"\nseed = 2\nupdates = 3', updates=4)
    assert config.flat() == load_config().flat() | {"lora.rank": 2, "seed": 2, "updates": 4}
    assert load_config() == load_config("tribes-tiny") != Config()


def test_another_base_drops_the_pinned_revision():
    pinned = override(Config(), {"model.base": "a/b", "model.revision": "123abc"})
    assert override(pinned, {"model.base": "a/b"}).model.revision == "123abc"
    assert override(pinned, {"model.base": "c/d"}).model.revision is None


@pytest.mark.parametrize("name", preset_files())
def test_each_preset_loads_and_describes_itself(name):
    path = preset_files()[name]
    assert path.read_text().startswith("# ") and describe_preset(path)
    assert not changes(stored_config(json.loads(json.dumps(load_config(name).to_json()))), load_config(name))
    assert not load_config(name).without_effect()


@pytest.mark.parametrize("world", envs.SETTINGS)
def test_every_setting_has_help_and_limits_that_hold(world):
    config = override(Config(), {"env.name": world})
    assert set(options(world)) == set(config.flat())
    for name, option in options(world).items():
        assert option.help.endswith("."), name
        own = config.flat()[name] if name == "agent.kind" else option.default  # a world may imply its kind
        assert override(config, {name: show(own)}) == config
        if option.kind in (int, float):
            for value in (option.low - 1, option.high + 1):
                with pytest.raises(InputError, match="it must be"):
                    override(config, {name: value})


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(sorted(options("tribes"))),
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4),
)
def test_any_value_is_refused_clearly_or_survives_config_json(name, value):
    try:
        config = override(Config(), {name: value})
    except InputError:
        return
    assert not changes(stored_config(json.loads(json.dumps(config.to_json(), allow_nan=False))), config)


def test_the_docs_list_the_settings_as_they_are():
    page = write_settings_table.PAGE.read_text(encoding="utf-8")
    assert page.endswith(write_settings_table.table()), "run `python scripts/write_settings_table.py`"
