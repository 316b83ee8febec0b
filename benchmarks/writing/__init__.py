"""The speed of the `write` agent. See docs/writing-agent.md."""
