"""Play a held-out episode greedily under transformers and PEFT. Only the world comes from tribes-jax.

    tribes export RUN --out EXPORT --format peft --with-base
    python write_in_pytorch.py EXPORT [NUMBER] [--compare]

It prints the episode as JSON. With --compare, tribes-jax plays it too, and any other token is a failure.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tribes_jax
from tribes_jax.extend import LEARNER, Reply

MARK = "\ue000"  # stands for a reply, to find what the template puts after one
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")  # if the template ends in this, it is part of the reply


class TextPolicy:
    """A chat whose ids only grow, as in training. Re-rendering the chat could retokenise the replies."""

    def __init__(self, export):
        self.prompt = json.loads((export / "prompt.json").read_bytes())
        if json.loads((export / "export-verification.json").read_bytes())["format"] != "peft":
            sys.exit("Only one format has the names that PEFT looks for. Export with --format peft.")
        if "messages" not in self.prompt:
            sys.exit("This agent chooses among options. Play it with play_in_pytorch.py.")
        if "seats" in self.prompt:
            sys.exit("This world has several speakers, and this script plays one. See docs/teams.md.")
        adapter = export / "adapters/policy"
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        source = export / "base" if (export / "base").is_dir() else config["base_model_name_or_path"]
        if source is None:
            sys.exit("This base is not on the hub. Export with --format peft --with-base.")
        options = {"revision": config["revision"], "trust_remote_code": False}
        self.tokenizer = AutoTokenizer.from_pretrained(source, **options)
        base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)
        self.model = PeftModel.from_pretrained(base, adapter).eval()
        self.messages, self.ids = list(self.prompt["messages"]), []

    def render(self, messages):
        template, variables = self.prompt["chat_template"], self.prompt["template_variables"]
        return self.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True, **variables
        )

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def after_reply(self, new):
        """The end marker, the new messages and the next reply's header."""
        earlier = [*self.messages[:-1], {"role": "assistant", "content": MARK}]
        return self.render(earlier + new).partition(MARK)[2]

    def reply(self, request):
        """None if the chat is full."""
        prompt, new = self.prompt, [message._asdict() for message in request.messages]
        framed = self.after_reply(new) if self.ids else self.render(self.messages + new)
        more, thought = self.encode(framed), "".join(OPEN_THOUGHT.findall(framed))
        ids = self.ids + more[bool(self.ids) and self.ids[-1] == more[0] :]
        room = prompt["max_episode_tokens"] - len(ids)
        if room < 1:
            return None
        self.messages += new
        options = {}
        if prompt["menu"] and request.menu:
            closing = self.encode("\n</think>\n\n") if thought else []
            legal = [[*closing, *self.encode(text), prompt["end_token"]] for text in request.menu]

            def allowed(_, row):
                written = row[len(ids) :].tolist()
                return [own[len(written)] for own in legal if own[: len(written)] == written]

            options["prefix_allowed_tokens_fn"] = allowed
        self.ids = self.model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=min(room, prompt["max_reply_tokens"]),
            eos_token_id=prompt["stop_tokens"],
            pad_token_id=prompt["end_token"],
            **options,
        )[0].tolist()
        written = self.ids[len(ids) :]
        cut = written[-1] not in prompt["stop_tokens"]
        said = written if cut else written[:-1]
        text = thought + self.tokenizer.decode(said, clean_up_tokenization_spaces=False)
        self.messages.append({"role": "assistant", "content": text})
        return None if cut and room < prompt["max_reply_tokens"] else Reply(LEARNER, text, cut)


def play(export, number):
    policy, world = TextPolicy(export), tribes_jax.load_world(export)
    if world.opponent_adapters:
        sys.exit("In this run the opponents write too, and this script plays only the trained policy.")
    task = world.held_out_task(0, number % (world.benchmark_tasks or number + 1))
    (episode,) = world.start([task])
    while episode.requests:
        if reply := policy.reply(episode.requests[0]):
            world.advance([episode], [[reply]])
        else:
            episode.overflow(LEARNER)
    return {"task": task.name, **episode.outcome()._asdict(), "messages": policy.messages, "ids": policy.ids}


def play_in_jax(export, number):
    return tribes_jax.load_policy(export, agent={"temperature": 0}, model={"dtype": "float32"}).play(number)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("number", type=int, nargs="?", default=0, help="Which held-out task.")
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    result = play(arguments.export, arguments.number)
    if arguments.compare:
        result["same_in_jax"] = play_in_jax(arguments.export, arguments.number).ids.tolist() == result["ids"]
    print(json.dumps(result))
    sys.exit(not result.get("same_in_jax", True))
