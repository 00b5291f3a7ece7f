"""From the command line's words to the typed config.

`for_hydra` rewrites the words in Hydra's grammar, with those that a user's file or a branch's run stands for. Hydra
composes them, `typed` checks the result, and `placed` gives it its folder. `hydra_errors` rewords whatever Hydra raises
on the way.
"""

import copy
import hashlib
import importlib.util
import io
import itertools
import os
import re
import traceback
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from framework.checkpoint.folders import is_resolved_config
from framework.checkpoint.migrate import upgraded_settings
from framework.cli.stored_runs import RunFinder, inherited
from framework.config import Config, dotted, registry
from framework.config.data import ENV_ROWS
from framework.config.options import file_defaults, option_file
from framework.config.section import unknown_key
from framework.config.training import EnvConfig
from framework.data.read.agents import supplies_rows
from framework.errors import UserError, first_line
from framework.report.run_folder import RunFolder
from framework.system.model_files import expanded
from framework.system.redaction import lost_keys, map_texts
from framework.system.terminal import say

CONFIG_MODULE = "framework.conf"
_UNCHOSEN = {"run": ".", "sweep": "multirun"}  # Hydra's folders, as conf/config.yaml has them
_APPLYING_OVERRIDES = ("hydra._internal.config_loader", "hydra.core.override_parser")
# Users' prompts, templates, stop strings, shell lines and notes, in which ${ is only text.
_TEXTS = ("data.system_prompt", "data.chat_template", "generation.stop", "launcher.setup", "run.notes")
_FILES = re.compile(r"\+?experiment=(.+\.ya?ml)|([^-=].*\.ya?ml)", re.IGNORECASE)
# The groups in which another option takes over none of a stored run's keys.
_REPLACED_WHOLE = ("task", "sp", "zero", "collator", "launcher", "logger")
# A ${ that cannot be meant as an interpolation, in a file that was resolved when it was written.
_LITERAL = re.compile(rf"(?<!\\)\$\{{(?!(?:oc|hydra|now|demo|{'|'.join(Config.__dataclass_fields__)})[.:]|\.)")


def compose(overrides: Sequence[str] = ()) -> Config:
    """The config that `python -m framework *overrides` would run."""
    prepare_hydra()
    with hydra_errors():
        return _composed(for_hydra(overrides))


def _composed(overrides: list[str]) -> Config:
    with _hydra():
        # Hydra's own node is slow to compose, and only an override or a user's file can put a folder there.
        with_hydra = any(re.match(r"\+*(hydra\.|experiment=)", text) for text in overrides)
        composed = hydra.compose("config", overrides, return_hydra_config=with_hydra)
        return placed(typed(composed), composed.get("hydra"))


def _hydra() -> AbstractContextManager[Any]:
    """A context in which Hydra is set up, as it already is in a sweep."""
    running = GlobalHydra.instance().is_initialized()
    return nullcontext() if running else hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3")


def placed(config: Config, hydra_node: Any) -> Config:
    """A single run's config, in the folder where it has begun or is to begin."""
    chosen = None if hydra_node is None or config.run.dir is not None else chosen_folder(hydra_node, "run")
    return RunFinder().placed(config, chosen)


def chosen_folder(hydra: DictConfig, mode: str) -> Path | None:
    """The user's `hydra.<mode>.dir`, if it is one that every rank and every attempt would find."""
    unresolved: Any = OmegaConf.to_container(hydra[mode])
    if unresolved["dir"] == _UNCHOSEN[mode] or hydra.job.chdir:  # then Hydra has made it the working folder
        return None
    if "${now:" in str(unresolved["dir"]):
        say(f"warning: hydra.{mode}.dir holds the time, so no run could resume there; only run.dir says where runs go")
        return None
    return Path(str(hydra[mode].dir))


def typed(composed: DictConfig) -> Config:
    """The checked `Config` for what Hydra has composed. Interpolations are resolved, except in users' texts."""
    raw: Any = OmegaConf.to_container(composed)
    places = (name.split(".") for name in _TEXTS)
    texts = {(group, key): raw[group][key] for group, key in places if key in raw.get(group, ())}
    composed = copy.deepcopy(composed)
    with flag_override(composed, ["readonly", "struct"], False):
        composed.pop("hydra", None)
        if _on_agents_rows(composed):
            composed.data.path = ENV_ROWS
        for group, key in texts:
            composed[group][key] = None
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    for (group, key), text in texts.items():
        values[group][key] = list(map(_unescaped, text)) if isinstance(text, list) else _unescaped(text)
    config = Config.from_dict(values)
    _refuse_redacted(config)
    if config.optim.options:  # a misspelt key, unless the optimizer's plugin takes it
        from framework.training.optimizer import configured_optimizer  # slow, since it imports torch

        configured_optimizer(config.optim)
    return config


def _refuse_redacted(config: Config) -> None:
    """Raises UserError if the task would use a setting that a run's config.yaml holds only in part."""
    values = config.to_dict()
    if config.launcher.name == "torchrun":
        del values["launcher"]
    if config.task.name in ("inspect", "plan"):
        values = {group: values[group] for group in ("model", "data")}
    if config.task.name != "export" and (keys := lost_keys(values)):  # an export has the checkpoint's settings
        raise UserError(
            f"a part of {', '.join(keys)} was redacted when the settings were saved; give the real value on the "
            f"command line, as {keys[0]}=..., or use the run's first command"
        )


def config_groups() -> dict[str, list[str]]:
    """Each group's options, its default first."""
    with _hydra():
        sources = GlobalHydra.instance().config_loader().get_sources()

    def listed(group: str, kind: ObjectType) -> list[str]:  # the loader's own listing copies its sources each time
        return sorted({name for source in sources if source.is_group(group) for name in source.list(group, kind)})

    usual = dotted(Config().to_dict()) | {"zero.name": f"stage{Config().zero.stage}"}
    return {
        group: sorted(options, key=lambda option: option != usual.get(f"{group}.name", "default"))
        for group in listed("", ObjectType.GROUP)
        if group != "hydra" and (options := [name for name in listed(group, ObjectType.CONFIG) if name[0] != "_"])
    }


def prepare_hydra() -> None:
    """Registers the plugins' option files and the `${demo:a,b}` resolver. Call it before composing."""
    Plugins.instance().register(_PluginConfigs)
    OmegaConf.register_new_resolver("demo", _demo, replace=True)


def for_hydra(overrides: Sequence[str]) -> list[str]:
    """The user's arguments in Hydra's grammar. A branch gets its run's settings in front of its own.

    A sweep's folder is named for the result, so a command that works must always be rewritten in the same way.
    """
    overrides = list(map(_in_grammar, _with_files(overrides)))
    if not (taken := inherited_overrides(overrides)):
        return overrides
    # Flags may come before the overrides or after them, but not between them.
    first = next(place for place, text in enumerate(overrides) if "=" in text and not text.startswith("-"))
    return [*overrides[:first], *taken, *overrides[first:]]


def _in_grammar(override: str) -> str:
    """One argument as Hydra needs it: with quotes, with `${` escaped in a text, and with `++` for a free-form key."""
    key, equals, value = override.partition("=")
    if not (key.startswith("-") or re.search(r"['\"\\{}()]", value)):  # Hydra refuses bare words that are not ASCII
        value = re.sub(r"[^],[]+", lambda word: word[0] if word[0].isascii() else f"'{word[0].strip()}'", value)
    if re.fullmatch(r"\w+=([\d.]+|true|false|null)", override):
        value = f"'{value}'"  # `zero=3` is then an unknown option, and gets the list of the known ones
    if key.lstrip("+") in _TEXTS:
        value = _literal(value)
    # Hydra refuses a key that the files lack, unless it is written `++algo.params.x=1`. `Config` checks these instead.
    name = key.removeprefix("+")
    free = name in _dict_fields() or re.match(r"(?!hydra\.)\w+\.\w+(\..*=|=\{)", name + equals + value)
    return f"++{name}={value}" if free and equals else key + equals + value


@cache
def _dict_fields() -> set[str]:
    return {
        f"{group}.{key}"
        for group, section in typing.get_type_hints(Config).items()
        for key, hint in typing.get_type_hints(section).items()
        if any(typing.get_origin(part) is dict for part in (hint, *typing.get_args(hint)))
    }


def _literal(text: str) -> str:
    """The text with each `${` escaped, so that OmegaConf takes none for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _unescaped(value: Any) -> Any:
    """Undoes OmegaConf's escaping of ${, which doubles the backslashes before it and adds one."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) else value


def inherited_overrides(overrides: Sequence[str]) -> list[str]:
    """The settings that a branch takes from its run, in Hydra's grammar. A command that is no branch has none."""
    if not any(re.match(r"\+*(run\.resume_from|experiment)=", text) for text in overrides):
        return []
    given, first_job = _parsed(overrides)
    if not (given.get("run.resume_from") and given.get("run.inherit", True)) or given.get("task") == "export":
        return []
    if (taken := inherited(given)) and _began_uninherited(first_job, given.get("hydra.sweep.dir")):
        return ["run.inherit=false"]
    # A stored ${ is text in any setting.
    return [_in_grammar(word if word.partition("=")[0] in _TEXTS else _literal(word)) for word in taken]


def _parsed(overrides: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The options and keys that a command sets, itself or through its file; and the overrides of its first job."""
    given, first_job, parser = dict[str, Any](), list[str](), OverridesParser.create()
    for text in overrides:
        with suppress(HydraException):  # a flag, or a mistake that Hydra is about to report
            override = parser.parse_overrides([text])[0]
            value = override if (swept := override.is_sweep_override()) else override.value()
            given[override.key_or_group] = getattr(value, "text", value)
            first = swept and next(override.sweep_string_iterator())
            first_job.append(f"{override.get_key_element()}={first}" if first else text)
    if isinstance(given.get("experiment"), str):
        given = dict(_in_recipe(given["experiment"])) | given
    return given, first_job


def _began_uninherited(own: list[str], sweep_dir: Any) -> bool:
    """Whether these settings alone have begun a branch with `run.inherit=false`, which then goes on as it began."""
    with suppress(UserError), hydra_errors():
        config = _composed(own)
        parents = (Path(str(parent)).expanduser() for parent in (config.run.dir, sweep_dir) if parent)  # of a sweep
        for folder in (config.run_dir, *(RunFinder().folder(config, parent) for parent in parents)):
            if (stored := RunFolder(folder).config()) and stored["run"].get("inherit") is False:
                return True
    return False


def _in_recipe(name: str) -> Iterator[tuple[str, Any]]:
    """The options and keys that an option of `experiment` sets. It may be a user's file."""
    with _hydra():
        path = f"experiment/{name}"
        source = next((s for s in GlobalHydra.instance().config_loader().get_sources() if s.is_config(path)), None)
        values: Any = {} if source is None else OmegaConf.to_container(source.load_config(path).config)
    for entry in values.pop("defaults", ()):
        if not isinstance(entry, str):
            yield from ((re.sub(r"^override +|/", "", group), option) for group, option in entry.items())
        elif entry != "_self_":
            yield from _in_recipe(entry)
    yield from dotted({group: section for group, section in values.items() if isinstance(section, dict)}).items()


def _with_files(arguments: Sequence[str]) -> list[str]:
    """The arguments, with `a.yaml`, `experiment=a.yaml` or `experiment=a.yaml,b.yaml` made into options of Hydra's.

    A user's file becomes an option of the `experiment` group, so the command line overrides it.
    """

    def is_file(path: str) -> bool:
        return os.path.isfile(expanded(path))  # noqa: PTH113 (pathlib raises for text that is no path)

    result, experiments = [], []
    for before, argument in itertools.pairwise(["", *arguments]):
        found = None if before in ("--config-name", "-cn") else _FILES.fullmatch(argument)
        if found and "=" in (found[2] or "") and not is_file(argument):
            found = None  # an override whose value is a file
        if found or argument.lstrip("+").startswith("experiment="):
            experiments.append(argument)
        if found:
            paths = found[1].split(",") if found[1] and not is_file(found[1]) else [found[1] or found[2]]
            argument = "experiment=" + ",".join(_register(Path(expanded(path)), arguments) for path in paths)
        result.append(argument)
    if len(experiments) > 1:
        raise UserError(f"{' and '.join(experiments)} would each set the whole run; give one of them")
    return result


def _register(file: Path, arguments: Sequence[str]) -> str:
    """Stores a file as an option of `experiment`, and gives its name. `algo: dpo` there chooses a group's option."""
    values, groups = _read(file), config_groups()
    _give_way(values, dict(text.split("=", 1) for text in arguments if re.match(r"\w+=", text)))
    defaults = values.pop("defaults", [])
    for group, section in list(values.items()):
        if group not in groups and group != "hydra":
            raise UserError(f"{file}: {unknown_key(str(group), groups)}")
        if group == "experiment":
            raise UserError(f"{file}: list a recipe as `defaults: [{section}]`, not as `experiment`")
        if section is None or isinstance(section, list):
            raise UserError(f"{file}: `{group}` should be an option's name, or keys and their values")
        if not isinstance(section, dict):
            defaults.append({f"override /{group}": str(values.pop(group))})
        elif (option := section.get("name")) in list(groups.get(group, ())):
            defaults.append({f"override /{group}": option})
            chosen = (text for text in arguments if text.startswith(f"{group}="))
            if other := next((text for text in chosen if text != f"{group}={option}"), None):
                raise UserError(f"{other}, but {file} has keys for {group}={option}; remove `name` there, or {other}")
    if "_self_" not in defaults:
        overriding = [isinstance(entry, dict) and str(next(iter(entry))).startswith("override ") for entry in defaults]
        defaults.insert(overriding.index(True) if any(overriding) else len(defaults), "_self_")
    digest = hashlib.sha256(str(file.resolve()).encode()).hexdigest()
    name = f"{re.sub(r'[^A-Za-z0-9]+', '_', file.stem)}-file-{digest[:6]}"
    ConfigStore.instance().store(name, {"defaults": defaults, **values}, group="experiment", package="_global_")
    return name


def _give_way(values: dict[Any, Any], chosen: Mapping[str, str]) -> None:
    """Takes out of a run's config.yaml, or of any file's `task`, what belongs to an option that `chosen` replaces.

    As in a branch, the new option takes over the keys that it has too, if the run had changed them.
    """
    stored = is_resolved_config(values)
    defaults = dotted(Config().to_dict()) | file_defaults(dotted(values)) if stored else {}
    for group in chosen.keys() & (values if stored else {"task"}):
        section = values[group] if isinstance(values.get(group), dict) else {}
        own = f"stage{section.get('stage')}" if group == "zero" else section.get("name")
        if own in (None, chosen[group]):
            continue
        files = [option_file(group, option) for option in chosen[group].split(",")]  # a sweep has several
        taken = {key for key in files[0] if group not in _REPLACED_WHOLE and all(key in file for file in files)}
        # An algorithm's file sets keys of other groups too.
        for key in {*(f"{group}.{name}" for name in section), *option_file(group, own), *itertools.chain(*files)}:
            home, name = key.split(".")
            unchanged = key in defaults and values.get(home, {}).get(name) == defaults[key]
            if unchanged or (home == group and (key not in taken or name == "name")):
                values.get(home, {}).pop(name, None)


def _read(file: Path) -> dict[Any, Any]:
    try:
        content = file.read_bytes()  # as bytes, so that a byte-order mark says how to decode them
        with suppress(yaml.YAMLError):  # OmegaConf knows more tags, and reports mistakes
            if is_resolved_config(plain := yaml.safe_load(content)):
                content = yaml.safe_dump(map_texts(upgraded_settings(plain), _escaped), sort_keys=False).encode()
        values = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror or error}); check its path") from error
    except (yaml.YAMLError, RecursionError) as error:  # the second at an alias inside what it names
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:1000]}") from error
    if not isinstance(values, dict) or not isinstance(values.get("defaults", []), list):
        raise UserError(f"{file} should map groups to their settings, as in `algo: dpo` or `optim: {{lr: 1e-6}}`")
    return values


def _escaped(text: str, keys: tuple[str, ...]) -> str:
    """A text of a run's stored settings, spelt so that OmegaConf reads it back as it is."""
    return _literal(text) if ".".join(keys) in _TEXTS else _LITERAL.sub(r"\\${", text)


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Rewords what Hydra and OmegaConf raise about a user's overrides."""
    try:
        yield
    except OverrideParseException as error:
        raise UserError(
            f"cannot read the override {error.override!r}; write key=value, and quote a value that holds spaces, "
            "commas, brackets, = or letters outside ASCII twice over, as in \"key='a value'\""
        ) from error
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group and error.options:
            options = ", ".join(name for name in error.options if not name.startswith("_"))
            raise UserError(f"{group}={option} is not an option; use one of {options}") from error
        raise UserError(str(error).split("\n\nConfig search path")[0].strip()) from error
    except HydraException as error:
        cause = error.__cause__ or error.__context__
        if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
            siblings = cause.parent_node.keys() if isinstance(cause.parent_node, DictConfig) else ()
            raise unknown_key(cause.full_key, (str(name) for name in siblings if name != "hydra")) from error
        raise UserError(" ".join(str(error).split())) from error
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        hint = r"; to keep ${ as text, write \${" if "nterpolation" in type(error).__name__ + reason else ""
        raise UserError(f"{error.full_key}: {reason}{hint}") from error
    except (ValueError, TypeError, OSError, RecursionError) as error:
        # Whole runs pass through here too, so the frames must tell.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if not any(name.startswith(_APPLYING_OVERRIDES) for name in modules):
            raise
        raise UserError(
            f"the overrides cannot be applied ({first_line(error)[:200]}); write GROUP=OPTION with a name that --help "
            "lists, or GROUP.KEY=VALUE with the whole value"
        ) from error


def _demo(in_demo: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """`${demo:a,b}` is `a` on the generated task and `b` on a user's data."""
    no_data = _root_.data.path is None and _root_.data.eval_path is None
    chosen = in_demo if no_data and _root_.task.name != "plan" and not _on_agents_rows(_root_) else otherwise
    return OmegaConf.create(chosen) if isinstance(chosen, list) else chosen  # --resolve cannot store a plain list


def _on_agents_rows(composed: DictConfig) -> bool:
    """Whether `data.path` is unset, and the agent's plugin has rows of its own, which then take the demo's place."""
    if composed.data.path is not None or composed.run.demo or composed.env.name == "none":
        return False
    env = EnvConfig(name=composed.env.name, function=composed.env.get("function"))
    try:
        return supplies_rows(env)
    except UserError:  # reading its rows will say why it does not load, and settings can be shown without that
        return True


class _PluginConfigs(SearchPathPlugin):
    """Adds Longrein's option files, and those of other packages, to Hydra's search path."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if all(CONFIG_MODULE not in element.path for element in search_path.get_path()):  # after --config-path
            search_path.append(provider="longrein", path=f"pkg://{CONFIG_MODULE}")
        for entry in registry.registered("configs"):  # found without importing its package
            package, *inner = entry.module.split(".")
            spec = importlib.util.find_spec(package)
            for root in (spec and spec.submodule_search_locations) or ():
                if (folder := Path(root, *inner)).is_dir():
                    search_path.append(provider=entry.name, path=f"file://{folder}")
