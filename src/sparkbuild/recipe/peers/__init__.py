"""Other tools' recipes and pasted commands, read as documents of ours.

Each value keeps its place in the user's own file, so every later check names the right line.
"""
