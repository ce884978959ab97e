"""Asking the installed vLLM what it accepts, for a lock."""
