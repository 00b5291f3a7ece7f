"""The rewards that a drawn run's samples should get, by their source, their role and their turns.

Where rows come from two sources, the second has rewards of its own, and may do without the agent.
"""

import json

from tests.drawn.toys import earned, reward

_FIRST = 2  # rows, so that the first step has both sources


def spread(completion_ids, **_):
    return [(max(ids) * 7 + min(ids) + len(ids)) % 11 / 10 for ids in completion_ids]


def write(rows, file):
    """The two sources' files, beside that of all rows."""
    for number, own in enumerate((rows[:_FIRST], rows[_FIRST:])):
        file.with_name(f"{file.name}.{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def in_one_source(line, rows, case):
    """A line of rollouts.jsonl with its row's number among all rows, and the reward that its source should give."""
    if "source" not in line:
        return line
    line = line | {"row": line["row"] + _FIRST * line["source"]}
    single = case["rollouts"] not in ("episodes", "roles") or (case["sources"] == "own_agents" and line["source"])
    assert ("sequences" not in line) == bool(single)
    if line.get("tag") == "earlier":  # it keeps the reward that it had
        return line
    return line | {"reward": _of_functions(line, rows, line["completion_ids"])}


def in_roles(lines, rows):
    """A step's parts of the episodes of `toys.players`, each in its role's group and with all that it has earned."""
    calls = {}
    for line in lines:
        (own,) = line["sequences"]
        calls[line["row"], line["sample"], line["role"]] = [own["ids"][slice(*span)] for span in own["trained"]]
    assert 3 * sum(role == "answerer" for *_, role in calls) == 2 * sum(role == "asker" for *_, role in calls)
    for line in lines:
        (first, last), (answer,) = (calls.get((line["row"], line["sample"], r), [[]]) for r in ("asker", "answerer"))
        given, sign = ([earned(first), 0.0], 1) if line["role"] == "asker" else ([earned(answer)], -1)
        total = _of_functions(line, rows, first + answer + last) + sign * earned(last) + sum(given)
        yield line | {"group": (line["row"], line["role"]), "given": given, "reward": total}


def _of_functions(line, rows, ids):
    (own,), (other,) = reward([ids], [rows[line["row"]]["prompt_length"]]), spread([ids])
    return 0.5 * own + 2 * other if line.get("source") else own
