"""Lets a click command take `@ FILE` and `--dotted.key value` beside its own options.

click cannot read those words: the keys are open-ended, and a value may look like an option, as in
`--slurm.args "-p short"`. So they are set aside before click sees the line, and `rl_core.config.sources` reads them.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import click
from click.shell_completion import CompletionItem

from rl_core.config import Config
from rl_core.config.foreign import hosted
from rl_core.config.keys import all_fields, dotted
from rl_core.config.sources import ConfigSource, read_sources

PASS_FLAGS_ON = ("--inference.args", "--slurm.args")  # the value of each is another program's flags
TYPO_SIMILARITY = 0.75  # difflib's usual 0.6 would take some of other tools' keys for misspelt options
EPILOG = "Every setting that `rl --help` lists is a flag here too, as in --sampling.max-tokens 256."


@dataclass(frozen=True)
class ConfigArguments:
    """The config files and the settings that a command line names, in the order in which they were typed."""

    files: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # each is "--key=value", or "--key" alone

    def __bool__(self) -> bool:
        return bool(self.files or self.flags)

    def sources(self) -> list[ConfigSource]:
        """Reads the files, the RL_* variables and the flags, from the weakest to the strongest."""
        return read_sources([*self.flags, *(f"@{file}" for file in self.files)])

    def overridden(self, key: str, value: object) -> "ConfigArguments":
        """Returns these arguments with one more flag, which wins over the others."""
        return ConfigArguments(self.files, [*self.flags, f"--{key}={value}"])

    def with_default(self, key: str, value: object) -> "ConfigArguments":
        """Returns these arguments with one more flag, which wins over the files but not over the other flags."""
        return ConfigArguments(self.files, [f"--{key}={value}", *self.flags])

    def flag_value(self, key: str) -> str | None:
        """Returns the text of the last flag that sets the key, or None if no flag does."""
        for flag in reversed(self.flags):
            name, _, value = flag.removeprefix("--").partition("=")
            if name.replace("-", "_") == key:
                return value
        return None


class ConfigCommand(click.Command):
    """A command whose function also gets `arguments`, the ConfigArguments of its command line."""

    allow_extra_args = True  # so that a stray word is refused below, with better advice than click's

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = self._options_by_name(ctx)
        for_click, arguments = _separate(args, options)
        ctx.meta["last_word"] = args[-1] if args else ""
        stray_words = super().parse_args(ctx, for_click)
        if not ctx.resilient_parsing:
            _refuse_stray_words(ctx, stray_words)
            _refuse_misspelt_options(ctx, arguments, list(options))
        ctx.params["arguments"] = arguments
        return stray_words

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[@ FILE ...]", *super().collect_usage_pieces(ctx), "[--key value ...]"]

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(EPILOG)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if incomplete.startswith("-"):
            options = super().shell_complete(ctx, incomplete)
            taken = self._options_by_name(ctx)
            return options + [item for item in _complete_config_flag(incomplete) if item.value not in taken]
        last_word = ctx.meta.get("last_word", "")
        if last_word == "@" or last_word.startswith("--"):  # a setting's value is often a path too
            return [CompletionItem(incomplete, type="file")]
        if "@".startswith(incomplete):
            return [CompletionItem("@", help="A config file follows.")]
        return []

    def _options_by_name(self, ctx: click.Context) -> dict[str, click.Option]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        return {name: option for option in options for name in option.opts}


def _separate(words: list[str], options: Mapping[str, click.Option]) -> tuple[list[str], ConfigArguments]:
    """Returns the words that click must read, and the config's."""
    for_click: list[str] = []
    arguments = ConfigArguments()
    rest = list(words)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if word == "@" and rest:
            arguments.files.append(rest.pop(0))
        elif word.startswith("@"):
            arguments.files.append(word[1:])
        elif name in options and equals and not name.startswith("--"):
            for_click += [name, value]  # click would read -n=5 as the value "=5"
        elif word in options and rest and _needs_value(options[word]):
            for_click += [word, rest.pop(0)]  # the value may begin with "@", as some models' names do
        elif name in options or word == "--" or not word.startswith("--"):
            for_click.append(word)
        elif not equals and rest and _is_value_of(word, rest[0], options):
            arguments.flags.append(f"{word}={rest.pop(0)}")
        else:
            arguments.flags.append(word)
    return for_click, arguments


def _is_value_of(flag: str, next_word: str, options: Mapping[str, click.Option]) -> bool:
    if flag in PASS_FLAGS_ON:
        return True
    is_short_option = next_word[:2] in options  # its value may be attached, as in -n8
    return not (next_word.startswith(("--", "@")) or is_short_option)


def _needs_value(option: click.Option) -> bool:
    """An option with a `flag_value`, such as --resume, may also stand alone."""
    return not option.is_flag and not isinstance(option.flag_value, str)


def _refuse_stray_words(ctx: click.Context, words: list[str]) -> None:
    if not words:
        return
    message = f'unexpected argument "{words[0]}".'
    if words[0].endswith(".toml"):
        message += f" Write: {ctx.command_path.strip()} @ {words[0]}"
    raise click.UsageError(message, ctx)


def _refuse_misspelt_options(ctx: click.Context, arguments: ConfigArguments, option_names: list[str]) -> None:
    """Refuses a flag that is nearer to one of the command's options than to any setting.

    Every other unknown flag is left to the config's validation, which suggests a key.
    """
    keys = [*Config.model_fields, *hosted.RENAMED, *hosted.IGNORED, *hosted.REFUSED]
    settings = [_flag_for((key,)) for key in keys]
    for flag in arguments.flags:
        name = flag.partition("=")[0].replace("_", "-")
        if name in settings or "." in name:
            continue
        nearest = difflib.get_close_matches(name, [*option_names, *settings], n=1, cutoff=TYPO_SIMILARITY)
        if nearest and nearest[0] in option_names:
            raise click.NoSuchOption(flag.partition("=")[0], possibilities=nearest, ctx=ctx)


def _complete_config_flag(incomplete: str) -> list[CompletionItem]:
    prefix = incomplete.replace("_", "-")
    typed_index = re.search(r"\.\d+(?=\.|$)", prefix)
    items = []
    for key, setting in all_fields():
        flag = _flag_for(key)
        if typed_index:  # the schema names every entry of a list "0"
            flag = flag.replace(".0.", f"{typed_index[0]}.")
        if flag.startswith(prefix):
            items.append(CompletionItem(flag, help=" ".join((setting.description or "").split())))
    return items


def _flag_for(key: tuple[str, ...]) -> str:
    return "--" + dotted(key).replace("_", "-")
