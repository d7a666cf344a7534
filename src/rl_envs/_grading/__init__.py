"""This package finds the answer in a model's reply, and compares it with the right one.

`rewards.py` has the ready-made rewards. `statements.py` finds where a reply states its final answer. Numbers are read
by `numbers.py`, with the help of `notation.py` and `numerals.py`. Formulas are compared by `maths.py`, and texts by
`texts.py` and `mentions.py`. `labels.py` serves the reward `choice`. `json_fields.py` and `json_shapes.py` serve
the reward `json`.
"""
