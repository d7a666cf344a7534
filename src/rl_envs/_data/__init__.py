"""This package reads a user's table, and turns its rows into examples. RL, SFT and the web page all read through it.

A row passes through the modules in this order:
- `tables.py` opens a file and yields records, with the help of `sheets.py`, `excel.py` and `json_tables.py`.
- `layouts.py` makes a row of each record. `prompts.py` and `options.py` build its prompt, from the columns that
  `columns.py` finds and the cells that `cells.py` reads.
- `answers.py` reads a row's right answers, `splits.py` says whether it is held out, and `examples.py` stores it.
- `few_shot.py` takes some of the stored rows as solved examples, for every prompt.
"""
