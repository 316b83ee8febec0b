"""The text part of Gemma 3's checkpoints that have a vision tower: 4B and larger."""

from dataclasses import replace

from tribes_models.families import Multimodal, gemma3_text

FAMILY = replace(
    gemma3_text.FAMILY,
    name="gemma3",
    multimodal=Multimodal(
        text_model_type="gemma3_text",
        peft_prefix="model.language_model.",
        skipped=(
            "model.vision_tower.",
            "model.multi_modal_projector.",
            "vision_tower.",
            "multi_modal_projector.",
        ),
        smallest_vision=None,
    ),
)
