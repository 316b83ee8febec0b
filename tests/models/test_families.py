"""A family is one file, and the digests that runs have stored do not depend on how families are written."""

import ast
import shutil
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest

import tribes_models
from tests.models import reference
from tribes_jax.runs.export import write_base
from tribes_models import ModelError, families
from tribes_models.base import Base, find_base
from tribes_models.hf_config import shape_from_config, shape_from_fields, transformers_config
from tribes_models.shape import Shape

ROOT = Path(__file__).parents[2]
TOKENS = reference.random_tokens(2, 20)
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
# Of the random weights and of the config, as computed before `Shape` had any field for a feature.
DIGESTS = {
    "tiny": ("693d3eb066c8c8d7", "6936d447d4ebf870"),
    "Qwen/Qwen3.5-0.8B-Base": ("c6aa41b2114b962b", "6af5b31a900685fe"),
    "Qwen/Qwen3.5-9B": ("1c1367f4ea7b1af7", "fe1048d9ed277049"),
    "Qwen/Qwen3-235B-A22B-Instruct-2507": ("aae3cab629486d28", "fafa80329bd8e4db"),
    "llama": ("cc60eae1e9221d06", "54e637f13b6510fd"),
    "qwen3": ("3862a1ee8110066c", "4ca427e36ed1b183"),
    "qwen3_moe": ("4a148d9bf40343e3", "d7c4996037c7fbf6"),
    "qwen3_5": ("655b86104503a8cd", "20ea511c0ce812d7"),
}


@dataclass(frozen=True)
class LaterShape(Shape):
    norm: str = "rms"
    softcap: float | None = None


@pytest.fixture
def add_mixtral(tmp_path_factory, monkeypatch):
    def add():
        folder = tmp_path_factory.mktemp("families")
        shutil.copy(Path(__file__).with_name("mixtral.py"), folder)
        monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
        families.families.cache_clear()

    yield add
    families.families.cache_clear()
    sys.modules.pop(f"{families.__name__}.mixtral", None)


def test_a_family_from_one_new_file_matches_transformers(add_mixtral, tmp_path):
    theirs = reference.torch_base("llama", **MIXTRAL)
    folder = reference.save_base(theirs, tmp_path / "base")
    with pytest.raises(ModelError, match="'mixtral' is not supported"):
        tribes_models.load(folder)
    add_mixtral()
    adapted = reference.with_lora(theirs, target_modules=["q_proj", "o_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    ours = tribes_models.load(folder, adapter=tmp_path / "adapter")
    reference.assert_close(ours.logits(TOKENS), reference.torch_logits(adapted, TOKENS))
    with pytest.raises(ModelError, match="sliding_window"):
        shape_from_config(MIXTRAL | {"sliding_window": 8})

    random = find_base(str(folder), random_weights=True)
    write_base(tmp_path / "random", random)
    expected = reference.torch_logits(reference.load_torch(tmp_path / "random"), TOKENS)
    reference.assert_close(random.load("float32").logits(TOKENS), expected)


@pytest.mark.parametrize("model_type", families.families())
def test_a_written_config_reads_back(model_type):
    shape = shape_from_config({"model_type": model_type})
    written = transformers_config(shape)  # always of a text-only model
    family = families.find_family(written["model_type"]).name
    assert shape_from_config(written) == replace(shape, family=family)


def test_no_code_outside_the_families_spells_a_model_type():
    paths = [*(ROOT / "tribes_jax").rglob("*.py"), *(ROOT / "models").rglob("*.py")]
    naming = {
        path.parent.name
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in families.families()
    }
    assert naming == {"families"}


def digests(base, shape):
    base = replace(base, shape=shape)
    return base.digest()[7:23], base.definition_digests()["config.json"][7:23]


@pytest.mark.parametrize("name", DIGESTS)
def test_stored_digests_stay_the_same_when_shape_gains_fields(name):
    if name in families.families():
        base = Base(name, None, shape_from_config({"model_type": name, "decoder_sparse_step": 2}), None, True)
    else:
        base = find_base(name, random_weights=True)
    later = LaterShape(**asdict(base.shape))
    assert digests(base, base.shape) == digests(base, replace(later, unrolled=True)) == DIGESTS[name]
    for change in ({"norm": "layer"}, {"qk_norm": not later.qk_norm}):
        assert not set(digests(base, replace(later, **change))) & set(DIGESTS[name])


@pytest.mark.parametrize(
    "unused",
    [
        {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 32},
        {"use_sliding_window": True, "max_window_layers": 0, "layer_types": ["full_attention"] * 32},
        {"rope_scaling": {"rope_type": "default", "factor": 4.0}, "original_max_position_embeddings": 8},
    ],
    ids=str,
)
def test_a_window_or_a_scaling_that_is_off_leaves_the_stored_digests(unused):
    shape = shape_from_config({"model_type": "qwen3"} | unused)
    assert digests(Base("qwen3", None, shape, None, True), shape) == DIGESTS["qwen3"]


def test_a_window_and_each_setting_of_a_scaling_change_the_digests():
    changes = [{}, {"use_sliding_window": True}, {"use_sliding_window": True, "sliding_window": 9}]
    changes += [{"rope_scaling": own} for own in (reference.LINEAR, reference.LLAMA3, reference.YARN)]
    edits = {"factor": 2, "beta_fast": 8, "attention_factor": 1.5, "original_max_position_embeddings": 64}
    changes += [{"rope_scaling": reference.YARN | {key: value}} for key, value in edits.items()]
    shapes = [shape_from_config({"model_type": "qwen3"} | change) for change in changes]
    found = {digest for shape in shapes for digest in digests(Base("qwen3", None, shape, None, True), shape)}
    assert len(found) == 2 * len(changes)


def test_a_shape_that_was_stored_without_features_gets_those_of_its_family():
    shape = find_base("tiny").shape
    added = {"qk_norm", "gated_attention", "norm_offset", "unrolled"}
    assert shape_from_fields({name: own for name, own in asdict(shape).items() if name not in added}) == shape
