"""Writes the manual's generated files: the reference, from the source, and the tutorial's notebook, from its page.

python docs/generate.py
"""

import ast
import json
import re
import tomllib
import types
import typing
from collections import defaultdict
from pathlib import Path

from framework.config import Config
from framework.config.section import Role

DOCS = Path(__file__).parent
ROOT = DOCS.parent
PACKAGES = {"framework": ROOT, "framework_plugins": ROOT / "plugins", "framework_launchers": ROOT / "launchers"}
NOTICE = "<!-- fmt:off -->\n\nGenerated from the source by `python docs/generate.py`."  # ruff leaves its code alone
# Users are handed objects of these classes, and only these members are public.
MEMBERS = {
    "Config": "run_dir",
    "Dataset": "source_sizes batch_size measure prefix_order",
    "ModelRunner": "weights dtype sharded",
    "Trainer": "__init__ rank tokenizer forward_backward forward optim_step logprobs values sample "
    "save load export close",
    "LLM": "chat respond generate picture role fork reward base_url anthropic_base_url api_key seed tokenizer sampling "
    "environment transcript count truncate limit on_scored",
}
BUILT_IN = "losses", "advantages", "reward_shaping", "group_filters", "rewards", "callbacks"
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def cell(text):
    """Text for a table, in which only code spans are markup."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(p if p.startswith("`") else re.sub(r"[|*\[]", r"\\\g<0>", p).replace("<", "&lt;") for p in parts)


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def summary(file):
    """The comment with which an option's file opens."""
    opening = re.match(r"(#.*\n)*", file.read_text())[0]
    return " ".join(line[2:] for line in opening.splitlines() if "@package" not in line)


def settings(file):
    """Each `(key, default, comment)` of an option's file, and of those that it builds on."""
    text = re.sub(r"\A(#.*\n)*", "", file.read_text())
    found = {}
    for parent in re.findall(r"^  - (?!_self_)(\w+)\s*(?:#.*)?$", text, re.MULTILINE):
        found |= {entry[0]: entry for entry in settings(file.with_stem(parent))}
    # Under `@package _global_`, keys stand beneath their group's name.
    group, above, indent = file.parent.name, [], "  " * ("@package _global_" in file.read_text())
    for line in text.splitlines():
        if line.lstrip().startswith("# "):
            above.append(line.lstrip()[2:])
            continue
        if indent and (opening := re.fullmatch(r"(\w+):", line)):
            group = opening[1]
        elif entry := re.fullmatch(rf"{indent}(?!name:)(\w+): +([^ #].*?)(?:  # (.*))?", line):
            name, default, comment = entry.groups()
            default = re.sub(r"\$\{demo:(.*),(.*)\}", r"\2`, demo `\1", f"`{default}`")
            found[f"{group}.{name}"] = f"{group}.{name}", default, " ".join([*above, comment or ""]).strip()
        above = []
    return found.values()


def described(hint):
    """The values that an annotation allows."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        marks = [own for mark in arguments[1:] for own in getattr(mark, "metadata", [mark])]
        bounds = {name[0]: (name, getattr(m, name)) for m in marks for name in BOUNDS if hasattr(m, name)}  # the last
        shown = [f"{BOUNDS[name]} {f'{x:g}' if float(f'{x:g}') == x else x}" for name, x in bounds.values()]
        return " ".join([described(arguments[0]), *shown])
    if origin in (typing.Union, types.UnionType):
        return ", ".join(dict.fromkeys(map(described, arguments)))
    if origin is typing.Literal:
        return ", ".join(json.dumps(value).strip('"') for value in arguments)
    names = {type(None): "null", str: "text", int: "int", float: "float", bool: "bool", tuple: "list", list: "list"}
    return names.get(origin or hint, "" if hint is typing.Any else "mapping")


def typed(key):
    """What the typed config says of a key: its values, and whether it may change when a run resumes."""
    group, name = key.split(".")
    hint = typing.get_type_hints(typing.get_type_hints(Config)[group], include_extras=True).get(name)
    return cell(described(hint)) if hint else "", "" if Config.role(key) is Role.EXPERIMENT else "yes"


def variants(users, everywhere):
    """A line for each text, with the options that have it, unless it holds for all that no other line names."""
    online = {f.stem for f in ROOT.glob("conf/algo/*.yaml") if "  - _online" in f.read_text()}
    lines, covered = [], everywhere <= {name for by in users.values() for name in by}
    for text, by in users.items():
        kin = [name for name in by if name.removeprefix("algo=") in online]
        names = ["online", *(name for name in by if name not in kin)] if len(kin) == len(online) else by
        usual = covered and 2 * len(everywhere & set(by)) > len(everywhere)
        lines.append((not usual, f"{text} ({', '.join(names)})", text))
    return "<br>".join(named if some else text for some, named, text in sorted(lines, key=lambda line: line[0]))


def keys_page():
    chosen = dict(re.findall(r"^  - (\w+): (\w+)", (ROOT / "conf/config.yaml").read_text(), re.MULTILINE))
    files = {group: sorted(ROOT.glob(f"conf/{group}/[!_]*.yaml")) for group in sorted(chosen)}
    options = defaultdict(lambda: defaultdict(list))  # key: default: the options that give it
    comments = defaultdict(lambda: defaultdict(list))
    for group in sorted(files.keys() - {"experiment"}):
        for file in sorted(files[group], key=lambda file: file.stem != chosen[group]):
            for key, default, comment in settings(file):
                option = file.stem if key.startswith(f"{group}.") else f"{group}={file.stem}"
                options[key][default].append(option)
                comments[key][comment].append(option)
    parts = [
        "# Groups and keys",
        f"{NOTICE} [Configuration](../configuration.md) shows how to set them.",
        "Options in brackets are those that have the key, or that default; *online* is all that train on rollouts. "
        "A *demo* value holds on the generated task. "
        "A *free* key [may change when a run resumes](../checkpoints.md#what-may-change).",
    ]
    for group, own in files.items():
        parts.append(f"## {group}")
        if len(own) == 1:
            parts.append(cell(summary(own[0])))
        else:
            rows = [[f"`{group}={f.stem}`" + " (default)" * (f.stem == chosen[group]), cell(summary(f))] for f in own]
            parts.append(table(["Option", "Is"], rows))
        everywhere, rows = {file.stem for file in own}, []
        for key in (key for key in options if key.startswith(f"{group}.")):
            said = {cell(comment): by for comment, by in comments[key].items() if comment}
            meaning = variants(said, everywhere) if len(said) > 1 else "".join(said)
            rows.append([f"`{key}`", variants(options[key], everywhere), meaning, *typed(key)])
        if rows:
            parts.append(table(["Key", "Default", "Meaning", "Takes", "Free"], rows))
    return parts


def source(module):
    path = PACKAGES[module.partition(".")[0]].joinpath(*module.split("."))
    return (file if (file := path.with_suffix(".py")).exists() else path / "__init__.py").read_text()


def definition(module, name):
    """The statement that defines a name, wherever it is imported from, and the lines of that file."""
    text = source(module)
    tree = ast.parse(text)
    for node in tree.body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if name in (getattr(node, "name", None), *(getattr(target, "id", None) for target in targets)):
            return node, text.splitlines()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return definition(node.module, alias.name)
    raise LookupError(f"{module} does not define {name}")


def members(node, lines):
    """The stubs of a class's public members, each after its line breaks."""
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        name = getattr(member, "name", None) or getattr(getattr(member, "target", None), "id", "_")
        usual = not name.startswith("_") or name in ("__init__", "__call__")
        if name in MEMBERS[node.name].split() if node.name in MEMBERS else usual:
            yield name, "\n" * (1 + hasattr(member, "body")) + stub(member, lines)


def stub(node, lines):
    """A definition as the source has it, with its comments and docstrings, less bodies and private members."""
    start = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) - 1
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    if not hasattr(node, "body"):
        return "\n".join(lines[start : node.end_lineno])
    first = node.body[0]
    head = "\n".join(lines[start : first.end_lineno if ast.get_docstring(node) else max(first.lineno - 1, node.lineno)])
    return head + "".join(text for _, text in members(node, lines))


def entry(title, module, name):
    text = stub(*definition(module, name))
    if name == "Trainer":  # a script's only opens and closes the one that has the calls
        inherited = members(*definition("framework.training.trainer", name))
        text += "".join(own for member, own in inherited if member not in ("__init__", "close"))
    return f"### `{title}`\n\n```python\n{text}\n```"


def public_names():
    """Each public module's `__all__`."""
    found = {}
    for package, parent in PACKAGES.items():
        for file in (parent / package).rglob("*.py"):
            if "\n__all__ = " in file.read_text():
                module = ".".join(file.relative_to(parent).with_suffix("").parts).removesuffix(".__init__")
                found[module] = ast.literal_eval(definition(module, "__all__")[0].value)
    return dict(sorted(found.items()))


def python_page():
    parts = ["# Public names", f"{NOTICE} [Plugins](../plugins.md#the-public-interface) says what they promise."]
    for module, names in public_names().items():
        opening = ast.get_docstring(ast.parse(source(module))).partition("\n\n")[0]
        parts += [f"## `{module}`", cell(opening), *(entry(name, module, name) for name in names)]
    return parts


def built_in_page():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    parts = ["# Built-in losses and rewards", f"{NOTICE} A plugin's further parameters are its options."]
    for group in BUILT_IN:
        parts.append(f"## `framework.{group}`")
        parts += [entry(name, *target.split(":")) for name, target in groups[f"framework.{group}"].items()]
    return parts


def notebook(page):
    """A code cell for each Python block of the page, and its text between them."""
    cells = []
    for index, text in enumerate(re.split(r"```python\n(.*?)```\n", page.read_text(), flags=re.DOTALL)):
        kind = {"cell_type": "code", "execution_count": None, "outputs": []} if index % 2 else {"cell_type": "markdown"}
        if text.strip():
            cells.append(kind | {"id": f"cell-{index}", "metadata": {}, "source": text.strip().splitlines(True)})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    return json.dumps(
        {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}, indent=1
    )


def generated():
    """The text that each generated file should have."""
    pages = {"keys": keys_page(), "python": python_page(), "built-in": built_in_page()}
    files = {DOCS / f"reference/{name}.md": "\n\n".join(filter(None, parts)) for name, parts in pages.items()}
    files[DOCS / "tutorials/your-own-loop.ipynb"] = notebook(DOCS / "tutorials/your-own-loop.md")
    return {path: text + "\n" for path, text in files.items()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
