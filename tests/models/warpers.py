"""The tokens that transformers would sample from."""

import pytest


def kept_by_transformers(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """[rows, options] bool. `generate`'s own method chooses the warpers and their order."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GenerationConfig(
        do_sample=True, temperature=float(temperature), top_k=top_k, top_p=top_p, min_p=min_p, num_beams=1
    )
    warpers = transformers.GenerationMixin()._get_logits_processor(config, device="cpu")
    return warpers(None, torch.tensor(logits)).isfinite().numpy()
