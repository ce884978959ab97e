"""Reaching nodes, working out how they are linked, and sending them what they lack."""
