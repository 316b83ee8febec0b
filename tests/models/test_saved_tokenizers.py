"""However a tokenizer was saved, it gives transformers' ids, and its digest follows what it means."""

import json
import shutil
import subprocess
import sys

import pytest
import transformers

from tests.models.tokenizer_folders import CHAT, END, SIZE, STOP, TAGS, TEXTS, WAYS, listed, token, way
from tribes_jax.runs.export import write_base
from tribes_models import ModelError
from tribes_models.base import find_base
from tribes_models.hub import EMBEDDED_FOLDER
from tribes_models.tokenizer import read_tokenizer


def assert_same_tokens(ours, theirs):
    assert {text: ours.token_to_id(text) for text in theirs.get_vocab()} == theirs.get_vocab()
    assert ours.added_ids == sorted(theirs.added_tokens_decoder)
    assert ours.named == theirs.special_tokens_map
    for text in ("", " ", *TEXTS[:3], "<think> a</think>"):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)
        assert ours.encode(text) == (ids := theirs.encode(text, add_special_tokens=False))
        assert ours.decode(ids) == theirs.decode(ids)


def digests(folder):
    return find_base(str(folder), random_weights=True).definition_digests()


@pytest.mark.parametrize("name", WAYS)
def test_a_folder_gives_transformers_ids_and_keeps_its_digests_when_saved_again(tmp_path, name):
    folder = WAYS[name](tmp_path / "first")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert_same_tokens(read_tokenizer(folder), theirs)

    theirs.save_pretrained(again := tmp_path / "again")
    shutil.copy(folder / "config.json", again)
    reloaded = transformers.AutoTokenizer.from_pretrained(again)
    assert_same_tokens(read_tokenizer(again), reloaded)
    # transformers forgets `legacy` when it saves, and the ids change with it.
    assert (digests(again) == digests(folder)) == (not getattr(theirs, "legacy", False))


@pytest.mark.slow
def test_smollm2_has_transformers_ids():
    base = find_base("HuggingFaceTB/SmolLM2-135M-Instruct", random_weights=True)
    assert_same_tokens(base.tokenizer(), transformers.AutoTokenizer.from_pretrained(base.folder))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (way("llama", "bytes", "CohereTokenizer"), "tokenizer_class is CohereTokenizer, whose code"),
        (way("llama", "unigram", "LlamaTokenizer"), "spell out every word"),
        (way("llama", "bytes", None, stored=False), "no tokenizer_class"),
        (way("llama", "bytes", None, listed(token("<new>"))), f"'<new>'.* token {SIZE}, but .* {SIZE + 3}"),
        (way("qwen3", "bytes", None, listed(*TAGS, first=SIZE + 9)), "disagree about '<think>'"),
        (
            way("qwen3", "bytes", None, {"fast_tokenizer_files": ["tokenizer.4.json"]}),
            "transformers' version",
        ),
        (way("qwen3", "bytes", None, {"added_tokens_decoder": {"1": {}}}), "lacks 'content'"),
        (way("qwen3", "bytes", None, files={"tokenizer.json": "{"}), r"tokenizer\.json"),
    ],
)
def test_an_ambiguous_tokenizer_is_refused_with_the_reason(tmp_path, build, reason):
    with pytest.raises(ModelError, match=reason):
        read_tokenizer(build(tmp_path))


def test_a_sentencepiece_model_alone_is_refused_with_the_cure(tmp_path):
    (WAYS["Llama's class"](tmp_path) / "tokenizer.json").rename(tmp_path / "tokenizer.model")
    with pytest.raises(ModelError, match=r"tokenizer\.model.*save_pretrained"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["Qwen2's class for Qwen3.5", "vocab.json with added_tokens.json", None])
def test_an_export_of_random_weights_keeps_the_ids(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tribes_jax.runs.export._write_random_weights", lambda *_: None)
    base = find_base(str(WAYS[name](tmp_path / "base")) if name else "Qwen/Qwen3.5-9B", random_weights=True)
    write_base(tmp_path / "out", base)
    assert_same_tokens(base.tokenizer(), transformers.AutoTokenizer.from_pretrained(tmp_path / "out"))


def test_reading_a_base_imports_neither_torch_nor_transformers(tmp_path):
    program = (
        "import sys; from tribes_models.base import find_base; find_base('tiny').load('float32');"
        "find_base(sys.argv[1], random_weights=True).definition_digests();"
        "sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program, WAYS["Qwen2's class"](tmp_path)], check=True)


def test_the_digests_that_runs_have_stored_stay_the_same(tmp_path):
    found = [find_base("tiny").definition_digests()]
    for number, name in enumerate(("tags only in the settings", "Llama's class")):
        folder = WAYS[name](tmp_path / str(number))
        (folder / "chat_template.jinja").write_text("{{ eos_token }}")
        found.append(digests(folder))
    assert [[own[part][7:19] for part in ("config.json", "tokenizer", "chat template")] for own in found] == [
        ["6936d447d4eb", "9d185762c727", "ca8ee45c3229"],
        ["bf3ff0566d73", "872f2e3eeca0", "dafab3e567ee"],
        ["6b8de4c2694c", "3e2a40f426a2", "34a75a7870f7"],
    ]
    assert find_base("tiny").digest()[:19] == "sha256:158799c731c8"
    assert find_base("tiny", random_weights=True).digest()[:19] == "random:693d3eb066c8"


def test_saving_a_config_or_a_template_in_another_way_changes_no_digest(tmp_path):
    folder = shutil.copytree(EMBEDDED_FOLDER, tmp_path / "base")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "a\nb"}))
    before = digests(folder)
    for loader in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        loader.from_pretrained(folder).save_pretrained(folder)
    (folder / "chat_template.jinja").write_bytes(b"a\r\nb")
    assert digests(folder) == before


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"config": {"rope_theta": 50}}, {"config.json"}),
        ({"files": {"generation_config.json": {"eos_token_id": SIZE + 2}}}, {"config.json"}),
        ({"settings": {"tokenizer_class": "GPT2Tokenizer"}}, {"tokenizer"}),
        ({"settings": listed(*CHAT, *TAGS)}, {"tokenizer"}),
        ({"files": {"added_tokens.json": {"x y": SIZE + 3}}}, {"tokenizer"}),
        ({"files": {"special_tokens_map.json": {"eos_token": STOP}}}, {"tokenizer"}),
        ({"settings": {"bos_token": STOP}}, {"chat template"}),
        ({"settings": {"pad_token": STOP, "model_max_length": 9}}, set()),
        ({"files": {"chat_template.jinja": "{{ bos_token }} "}}, {"chat template"}),
    ],
)
def test_an_edit_changes_the_digest_of_its_own_part(tmp_path, options, changed):
    settings = {"chat_template": "{{ bos_token }}", "bos_token": END}
    before = digests(way("qwen3", "bytes", None, settings)(tmp_path / "before"))
    edited = options | {"settings": settings | options.get("settings", {})}
    after = digests(way("qwen3", "bytes", None, **edited)(tmp_path / "after"))
    assert {part for part in before if before[part] != after[part]} == changed
