"""Play a `choose` agent in PyTorch. Needs torch, transformers and peft.

    tribes export RUN --out EXPORT --format peft --with-base
    python play_in_pytorch.py EXPORT --episode [SEED]
    python play_in_pytorch.py EXPORT [TEAM [UNITS.json]]

`--episode` plays a whole episode, each team with its own adapter. Only the world runs in JAX.

Without it, one team makes single decisions, and JAX is not needed. UNITS.json lists units, each as one
number for each fact in prompt.json; by default the units in probes.json play. Each output line has a unit's
state, its answers and their probabilities. The answer from a menu is the entry's number.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


class Agent:
    """One frozen base, with an adapter and a pointer head for each team."""

    def __init__(self, export):
        verification = read(export / "export-verification.json")
        self.teams, self.prompt = verification["teams"], read(export / "prompt.json")
        if "facts" not in self.prompt:
            sys.exit("This agent writes text. Play it with write_in_pytorch.py.")
        if verification["format"] != "peft":
            sys.exit(
                "Only one format has the names that PEFT looks for. Export with --format peft --with-base."
            )
        self.questions = [question for row in self.prompt["rows"] for question in row["questions"]]
        adapters = [export / "adapters" / team for team in self.teams]
        config = read(adapters[0] / "adapter_config.json")
        source = export / "base" if (export / "base").is_dir() else config["base_model_name_or_path"]
        if source is None:
            sys.exit("This base is not on the hub. Export with --format peft --with-base.")
        base = AutoModelForCausalLM.from_pretrained(
            source, revision=config["revision"], dtype=torch.float32, trust_remote_code=False
        )
        # Adapters are named by number, since a team's name could clash with an attribute of a module.
        self.model = PeftModel.from_pretrained(base, adapters[0], adapter_name="team0").eval()
        for number, adapter in enumerate(adapters[1:], start=1):
            self.model.load_adapter(adapter, adapter_name=f"team{number}")
        self.heads = [load_file(adapter / "pointer_head.safetensors") for adapter in adapters]

    def phrases(self, facts):
        return [choices[value] for choices, value in zip(self.prompt["facts"], facts, strict=True)]

    @torch.no_grad()
    def probabilities(self, team, units):
        """For each question, [units, options]. `team` is a number, and `units` lists each unit's facts."""
        self.model.set_adapter(f"team{team}")
        opening, head, found = self.prompt["opening"], self.heads[team], []
        states = [[phrase["tokens"] for phrase in self.phrases(facts)] for facts in units]
        ends = len(opening) + torch.tensor([list(itertools.accumulate(map(len, own))) for own in states])
        each = torch.arange(len(units))[:, None]
        for row in self.prompt["rows"]:
            rows = [torch.tensor([*opening, *itertools.chain(*own), *row["tail"]]) for own in states]
            # Padding on the right needs no mask: no real token attends to it.
            tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            hidden = self.model.get_base_model().model(tokens, use_cache=False).last_hidden_state
            lengths = ends[:, -1:] + len(row["tail"])
            for question in row["questions"]:
                # Negative places count from a row's end. A menu entry is read at the last token of its
                # fact's phrase, and is legal unless that fact is 0.
                menu = question.get("menu")
                places = ends[:, menu] - 1 if menu else torch.tensor(question["option_places"]) % lengths
                keys = hidden[each, places] @ head["key.weight"].T + head["key.bias"]
                decision = hidden[each, question["decision_place"] % lengths]
                query = decision @ head["query.weight"].T + head["query.bias"]
                logits = (keys * query).sum(-1) / query.shape[-1] ** 0.5 / self.prompt["temperature"]
                if menu:
                    logits[torch.tensor(units)[:, menu] == 0] = -torch.inf
                found.append(logits.softmax(-1))
        return found


def print_decisions(agent, team, units):
    for facts in units:
        state = "".join(phrase["text"] for phrase in agent.phrases(facts))
        decision = {"state": state, "answers": {}, "probabilities": {}}
        for question, (chances,) in zip(agent.questions, agent.probabilities(team, [facts]), strict=True):
            answer = torch.multinomial(chances, 1).item()
            decision["answers"][question["name"]] = (
                question["options"][answer] if question["options"] else answer
            )
            decision["probabilities"][question["name"]] = chances.tolist()
        print(json.dumps(decision))


def play_episode(agent, export, seed):
    import jax
    import numpy as np

    import tribes_jax

    jax.config.update("jax_platforms", "cpu")
    torch.manual_seed(seed)
    world = tribes_jax.load_world(export)
    step, keys = jax.jit(world.step), jax.random.split(jax.random.key(seed), 1 + world.ticks)
    state, timestep = jax.jit(world.reset)(keys[0])
    scores = {}
    for tick, key in enumerate(keys[1:], start=1):
        alive, facts = np.array(timestep.obs.alive), np.array(world.facts(timestep.obs))
        action = np.zeros((len(alive), len(agent.questions)), np.int32)
        for team, own in enumerate(np.arange(len(alive)).reshape(len(agent.teams), -1)):
            if (units := own[alive[own]]).size:
                chances = agent.probabilities(team, facts[units].tolist())
                action[units] = torch.cat([torch.multinomial(rows, 1) for rows in chances], dim=1).numpy()
        state, timestep = step(key, state, action)
        scores = {name: scores.get(name, 0) + np.array(own) for name, own in world.scores(timestep).items()}
        print(f"tick {tick}: {alive.sum()} of {len(alive)} units decide")
        if timestep.terminated or timestep.truncated:
            break
    shown = [name for name in scores if not name.startswith("_")]
    for number, team in enumerate(agent.teams):
        print(f"{team}:", "  ".join(f"{name} {scores[name][number]:.3f}" for name in shown))


def read(path):
    return json.loads(path.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("team", nargs="?")
    parser.add_argument("units", nargs="?", type=Path)
    parser.add_argument("--episode", nargs="?", const=0, type=int, metavar="SEED")
    args = parser.parse_args()
    if args.episode is not None and args.team:
        parser.error("all teams play an --episode, so name none")
    agent = Agent(args.export)
    team = args.team or agent.teams[0]
    if team not in agent.teams:
        parser.error(f"the teams are {', '.join(agent.teams)}")
    if args.episode is not None:
        play_episode(agent, args.export, args.episode)
    else:
        probes = read(args.export / "probes.json")["teams"][team]
        units = read(args.units) if args.units else [probe["facts"] for probe in probes]
        print_decisions(agent, agent.teams.index(team), units)


if __name__ == "__main__":
    main()
