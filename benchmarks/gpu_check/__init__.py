"""All that only a GPU can show, in one report. See docs/gpus.md."""
