"""An export's README.md: what it is, where it came from, how to load it, and what it does not show."""

import json
import shlex
from typing import Any

from tribes_jax.agents.settings import TRUNCATIONS, AgentSettings
from tribes_jax.kept_files import INPUTS
from tribes_jax.runs.markdown import block, code, table
from tribes_jax.runs.objective import departures
from tribes_jax.runs.tensor_files import Origin
from tribes_jax.terminal import cell, cut_note
from tribes_models.families import find_family
from tribes_models.hub import EMBEDDED_NAME

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that its --max-lora-rank takes, but 1
_FILES = {
    "config.json": "The settings that the run used. It works as `--config`.",
    "provenance.json": "The base model, the environment, the devices and the software that the run used.",
    "prompt.json": "The prompt as token ids, and the phrase for each value of each observation feature.",
    "probes.json": "Sample observations and JAX's action probabilities for them, for `tribes verify`.",
    f"{INPUTS}/": "Copies of the files that the settings name, such as a prompt template.",
    "evaluation.json": "Scores of this update on held-out episodes.",
    "warm-start.json": "Where the run's initial weights came from.",
    "export-verification.json": "The result of comparing every tensor with the checkpoint.",
    "upload-manifest.json": "The size and SHA-256 of every file.",
}
_TEXT_POLICY_FILES = {
    "prompt.json": "The chat template, the messages that start each chat, stop tokens and sampling settings.",
    "probes.json": "A short chat, with the log-probabilities that JAX gave its tokens.",
}


def model_card(
    origin: Origin, verification: dict[str, Any], records: dict[str, Any], licence: bool | None
) -> str:
    """`records` are the other files by name. `licence` says if base/ has one, and is None with no base/."""
    base, world = origin.provenance["base"], origin.provenance["world"]
    front = ["tags: [lora, reinforcement-learning, tribes-jax]"]
    front += [f"base_model: {json.dumps(base['id'])}"] if origin.on_hub else []
    parts = [
        "\n".join(["---", *front, "---"]),
        f"# Agents for the world {code(world['name'])}, at update {origin.update}",
        "> **Random weights.** The base had the architecture of the model named below, but not its weights. "
        "These adapters mean nothing on the real model, and the scores say nothing about it."
        if base["random_weights"]
        else "",
        _summary(origin),
        "## Provenance",
        table(("Item", "Value"), _provenance(origin, verification)),
        "## Files",
        table(("File", "Contents"), _files(origin, verification["format"], records, licence)),
        "## Loading",
        _loading(origin, verification["format"], with_base=licence is not None),
        "## Scores",
        _scores(records.get("evaluation.json"), len(origin.teams)),
        "## Limits",
        "\n".join(f"- {limit}" for limit in _limits(origin, verification["format"], records)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _summary(origin: Origin) -> str:
    if origin.writes:
        return (
            "Trained with tribes-jax. This is a LoRA adapter on a frozen base. The model acts by generating "
            "text. Use the chat template in `prompt.json`, and start each chat with the messages there."
        )
    who = f"Each of the {len(origin.teams)} teams has" if len(origin.teams) > 1 else "The agent has"
    return (
        f"Trained with tribes-jax. {who} a LoRA adapter and a pointer head on one frozen base. "
        "The head scores the actions that the prompt lists. Together they are a policy, not a chat model."
    )


def _writing(config: dict[str, Any]) -> dict[str, str]:
    agent, loss, schedule = config["agent"], config["loss"], config["schedule"]
    objective = f"{code(loss['objective'])}, with ECHO at {loss['echo']:g}"
    if changes := [
        f"{code(name)} {code(value)}" for name, value in schedule.items() if value or isinstance(value, float)
    ]:
        objective += f"; schedule: {', '.join(changes)}"
    truncation = AgentSettings(**{name: agent[name] for name in TRUNCATIONS if name in agent}).truncation
    decoding = f"temperature {agent['temperature']:g}, "
    decoding += "".join(f"{name.replace('_', '-')} {value:g}, " for name, value in truncation.items())
    decoding += f"thinking {'on' if agent['thinking'] else 'off'}"
    return {
        "Objective": objective,
        "Decoding": decoding + ", constrained to the legal replies" * agent["menu"],
        "Token limits": f"{agent['max_reply_tokens']:,} a reply, {agent['max_episode_tokens']:,} an episode",
    }


def _provenance(origin: Origin, verification: dict[str, Any]) -> dict[str, str]:
    provenance, config, lora = origin.provenance, origin.config, origin.lora
    base, world, git = provenance["base"], provenance["world"], provenance.get("git")
    version = provenance.get("packages", {}).get("tribes-jax", "unknown")
    commit = f", commit {code(git['commit'])}{' with local changes' * git['dirty']}" if git else ""
    heads = "" if origin.writes else "with the heads, "
    details = (
        _writing(config) if origin.writes else {"Prompt": f"the {code(config['agent']['layout'])} layout"}
    )
    return {
        "Base": code(base["id"]) + (f" at revision {code(base['revision'])}" if base["revision"] else ""),
        "Base's weights": code(base["weight_digest"]),
        "World": f"{code(world['name'])}, version {code(world['version'])}",
        "Training": f"to update {origin.update}, with {config['rollout']['worlds']} episodes in each, "
        f"seed {config['seed']}, in {code(config['model']['dtype'])}",
        "Adapters": f"rank {lora.rank}, alpha {lora.alpha:g}; {heads}{verification['tensors']:,} "
        f"tensors and {verification['parameters']:,} parameters",
        **details,
        "Software": f"tribes-jax {code(version)}{commit}",
    }


def _files(origin: Origin, form: str, records: dict[str, Any], licence: bool | None) -> dict[str, str]:
    if form == "native":
        adapters = "Every team's adapter." if origin.teams[1:] else "The adapter."
        holds = adapters if origin.writes else "Every team's adapter and pointer head."
        files = {"adapters.safetensors": holds}
    elif origin.writes:
        holds = "A PEFT adapter, and `origin.json`, which names its run."
        files = {f"adapters/{team}/": holds for team in origin.teams}
    else:
        folders = f"For {', '.join(map(code, origin.teams))}: a PEFT adapter, and `pointer_head.safetensors`."
        files = {"adapters/TEAM/": folders}
    if licence is not None:
        terms = "under its own licence" if licence else "which came with no licence file: look up its terms"
        files["base/"] = f"The base model, {terms}."
    present = {*records, "export-verification.json", "upload-manifest.json"}
    described = _FILES | (_TEXT_POLICY_FILES if origin.writes else {})
    files |= {name: text for name, text in described.items() if name in present}
    return {code(name): text for name, text in files.items()}


def _loading(origin: Origin, form: str, *, with_base: bool) -> str:
    base, team, reachable = origin.provenance["base"], origin.teams[0], origin.on_hub or with_base
    parts = [
        "With tribes-jax, from this folder:",
        "```sh\ntribes verify .\ntribes eval --checkpoint .\n"
        "tribes train --config config.json --warm-start .\n```",
    ]
    if form == "peft" and reachable:
        on_hub = f"{json.dumps(base['id'])}, revision={json.dumps(base['revision'])}"
        source = '"base"' if with_base else on_hub
        parts += [
            "In PyTorch:",
            block(
                "from peft import PeftModel\nfrom transformers import AutoModelForCausalLM\n\n"
                f"base = AutoModelForCausalLM.from_pretrained({source})\n"
                f"model = PeftModel.from_pretrained(base, {json.dumps(f'adapters/{team}')})",
                "python",
            ),
            "`examples/write_in_pytorch.py` in tribes-jax plays an episode that way."
            if origin.writes
            else "Decisions come from the pointer head, not from the language model's own head. "
            "`examples/play_in_pytorch.py` in tribes-jax makes them from these files, with no JAX.",
        ]
    elif form == "vllm":
        parts.append(
            f"The tensors in {code(f'adapters/{team}')} are named for vLLM."
            + " It applies an adapter only: decisions also need the pointer head, on the model's last hidden "
            "states." * (not origin.writes)
        )
        parts += [_vllm(origin, with_base=with_base)] if reachable else []
    if form != "peft" or not reachable:
        command = "tribes export . --out ../for-pytorch --format peft" + " --with-base" * (not origin.on_hub)
        why = "This base is not on the Hugging Face Hub, so it has to go with the adapters. "
        parts.append(f"{'' if reachable else why}For PyTorch, convert this export: `{command}`.")
    return "\n\n".join(parts)


def _vllm(origin: Origin, *, with_base: bool) -> str:
    """By default vLLM refuses a rank above 16, and leaves out an adapter's `lm_head`."""
    base, lora = origin.provenance["base"], origin.lora
    model = ["base"] if with_base else [base["id"], "--revision", base["revision"]]
    fused = find_family(origin.shape.family).fused_expert_adapters  # gate and up, at twice the rank
    needed = lora.rank * (1 + fused)
    rank = next((rank for rank in _VLLM_RANKS if rank >= needed), needed)
    lines = (
        ["vllm", "serve", *model],
        ["--enable-lora", "--max-lora-rank", str(rank)]
        + ["--enable-lora-embedding-modules"] * ("lm_head" in lora.targets),
        ["--lora-modules", *(f"{team}=adapters/{team}" for team in origin.teams)],
    )
    return block(" \\\n  ".join(map(shlex.join, lines)), "sh")


def _scores(evaluation: dict[str, Any] | None, teams: int) -> str:
    if evaluation is None:
        return "This update was not evaluated. `tribes eval --checkpoint .` does that."

    scores = {code(name): cell(score) for name, score in evaluation["metrics"].items()}
    seats = ", with these agents playing every team" * (teams > 1)
    if "opponent" in evaluation:
        seats = f", with each trained seat alone against {code(evaluation['opponent'])}"
    elif fixed := evaluation.get("fixed_seats"):
        seats = ", with " + " and ".join(f"{code(player)} as {code(seat)}" for seat, player in fixed.items())
    over = f"Over {evaluation['episodes']} held-out episodes{seats}{cut_note(evaluation)}"
    return f"{over}:\n\n" + table(("Score", "Mean (95% interval)"), scores)


def _limits(origin: Origin, form: str, records: dict[str, Any]) -> list[str]:
    limits = [
        "This is one training seed. Nothing here shows that training had converged, or that the agents "
        + ("cooperate, communicate, or " if len(origin.teams) > 1 else "")
        + "do as well on other tasks or against other players.",
        "The adapters are valid only for the base's exact weights and for the prompt in `prompt.json`.",
        "There is no optimizer state: a new run can start from these weights, but the old one cannot resume.",
    ]
    if origin.writes and origin.config["agent"]["menu"]:
        limits.append(
            "Training and evaluation used constrained decoding. Without it, the model may do worse."
        )
    if not origin.writes:
        parts = ("rollout", "loss")
        limits += departures(
            {f"{part}.{name}": x for part in parts for name, x in origin.config[part].items()}
        )
    if origin.provenance["base"]["id"] == EMBEDDED_NAME:
        limits.append("The embedded base is very small and was never pretrained. It knows no language.")
    if form == "vllm" and find_family(origin.shape.family).multimodal:
        limits.append(
            "The tensors' names are those of the multimodal class, as vLLM serves it. On a text-only model, "
            "PEFT loads them with only a warning and gives the base's output."
        )
    if "probes.json" not in records:
        limits.append("There is no `probes.json`, so `tribes verify` cannot compare PyTorch with JAX.")
    return [*limits, "The base model stays under its own licence."]
