"""The dense Llamas, 1 to 3.3, and models built like them, such as SmolLM2."""

from tribes_models.families import Family

FAMILY = Family("llama", "LlamaForCausalLM")
