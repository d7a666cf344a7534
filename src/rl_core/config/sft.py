"""The [sft] table. The docstrings are the text of `rl --help`."""

from pydantic import Field

from rl_core.config.section import Count, Section, Text


class Sft(Section):
    data: Text
    """What `rl sft` trains on: a CSV, JSON, Parquet or Excel file, a Hub dataset, or the folder of a run or eval."""
    encoding: Text | None = None
    """Of a text file, such as "cp1252". Unset: UTF-8, or as its byte order mark says."""
    subset: Text | None = None
    """For a Hub dataset that has several, or a workbook's sheet."""
    split: Text = "train"
    """Of a Hub dataset."""
    prompt_column: Text | None = None
    """The column with the prompt, or with the whole chat. Unset: one with a usual name."""
    prompt_template: Text | None = None
    """Builds the prompt from the columns that it names in braces, such as "{title}: {review}"."""
    completion_column: Text | None = None
    """The column with the reply. Unset: one with a usual name."""
    min_reward: float | None = None
    """From a run, take rollouts with at least this reward. Unset: the best quarter."""
    validation_examples: int = Field(200, ge=0, le=100_000)
    """The most held-out examples that the validation loss is taken on. 0: none, and nothing is held out."""
    held_out_fraction: float = Field(0.1, ge=0, lt=1)
    """The share of the rows that is never trained on. The `dataset` environment holds out the same rows."""
    validation_interval: Count = 25
    """Steps between validations."""
