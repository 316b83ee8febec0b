"""Teach SmolLM2 to find the smallest of four numbers: python examples/smallest_number.py"""

import random
import re

import tribes_jax


def correct(completions, answer, **kwargs):
    return [re.findall(r"\d+", text)[:1] == [own] for text, own in zip(completions, answer, strict=True)]


QUESTION = "Which is smallest: {}, {}, {} or {}?\nAnswer: "
draws = [random.Random(seed).sample(range(10, 100), 4) for seed in range(3000)]
rows = [{"prompt": QUESTION.format(*numbers), "answer": str(min(numbers))} for numbers in draws]
settings = {
    "env": {"name": "dataset", "train": rows, "rewards": [correct], "raw_prompts": True},
    "model": {"base": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "agent": {"max_reply_tokens": 3},
    "updates": 60,
}

if __name__ == "__main__":
    tribes_jax.train(out="runs/smallest", **settings)
