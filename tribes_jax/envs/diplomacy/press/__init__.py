"""Diplomacy with press, played through 12 tools."""
