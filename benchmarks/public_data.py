"""Downloads the public data of docs/results.md and docs/performance.md, and reshapes it into rows.

python -m benchmarks.public_data data
"""

import argparse
import csv
import io
import itertools
import json
import re
import urllib.request
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

Row = dict[str, Any]

_GSM8K = "openai/grade-school-math/3101c7d/grade_school_math/data"
_SELF_INSTRUCT = "yizhongw/self-instruct/0b26cca"
_SQUALITY = "nyu-mll/SQuALITY/dc08d4f/data"
_NLVR = "lil-lab/nlvr/1892484/nlvr/dev"
_STORIES = ("50827", "51152", "62997", "50802", "48513", "49838", "50998", "63419", "32667", "30004")
_AIRLINE_TASKS = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, rows in _files():
        file, lines = folder / name, [json.dumps(row) for row in rows]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("[\n" + ",\n".join(lines) + "\n]\n" if file.suffix == ".json" else "\n".join([*lines, ""]))
        print(f"{file}: {len(lines):,} rows")
    (file := folder / "nlvr/dev.parquet").parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(_nlvr, _fetch(f"{_NLVR}/dev.json", True)))), file)
    print(file)


def _files() -> Iterator[tuple[str, Iterable[Row]]]:
    for split in ("train", "test"):
        problems = _fetch(f"{_GSM8K}/{split}.jsonl")
        yield f"gsm8k/{split}.jsonl", problems
        yield f"gsm8k-pairs/{split}.jsonl", conclusions(problems)
        yield f"gsm8k-calculations/{split}.jsonl", calculations(problems)
    questions = _download("koppula/TruthfulQA/f6be04e/TruthfulQA.csv").decode("utf-8-sig")
    yield "truthfulqa/pairs.jsonl", map(_truthful, csv.DictReader(io.StringIO(questions)))
    yield "pandalm/pairs.jsonl", pandalm(_fetch("WeOpenML/PandaLM/3871806/data/testset-v1.json"))
    compared = _fetch("allenai/FineGrainedRLHF/a1469d4/tasks/qa_feedback/data/dev_feedback.json")
    yield "qa-feedback/pairs.jsonl", qa_feedback(compared)
    names = "data/seed_tasks.jsonl", "human_eval/user_oriented_instructions.jsonl"
    tasks = [task for name in names for task in _fetch(f"{_SELF_INSTRUCT}/{name}")]
    yield "self-instruct/alpaca.json", ({"instruction": task["instruction"], **task["instances"][0]} for task in tasks)
    rated = _fetch(f"{_SQUALITY}/human-eval/all-responses.jsonl")
    yield "squality/pairs.jsonl", squality(_fetch(f"{_SQUALITY}/v1-3/txt/test.jsonl"), rated, _STORIES)
    episodes = _fetch("sierra-research/tau-bench/59a200c/historical_trajectories/gpt-4o-airline.json")
    episodes.sort(key=lambda episode: (episode["task_id"], episode["trial"]))
    kept = (episode for episode in episodes if episode["task_id"] < _AIRLINE_TASKS)
    yield "tau-bench/episodes.jsonl", ({"messages": episode["traj"], "reward": episode["reward"]} for episode in kept)


def _fetch(path: str, lines: bool = False) -> list[Row]:
    """The rows of a JSON or JSONL file."""
    content = _download(path)
    return list(map(json.loads, content.splitlines())) if lines or path.endswith(".jsonl") else json.loads(content)


def _download(path: str) -> bytes:
    """A file on GitHub, as `owner/repository/commit/file`."""
    with urllib.request.urlopen(f"https://raw.githubusercontent.com/{path}", timeout=120) as response:
        return response.read()


def _nlvr(row: Row) -> Row:
    """A statement, the first of its picture's six orders of boxes, and counts from the scene's description."""
    name, shapes = f"dev-{row['identifier']}-0.png", [shape for box in row["structured_rep"] for shape in box]
    image = {"bytes": _download(f"{_NLVR}/images/{row['directory']}/{name}"), "path": name}
    counts = {"yellow": sum(shape["color"].lower() == "yellow" for shape in shapes), "objects": len(shapes)}
    counts["triangles"] = sum(shape["type"] == "triangle" for shape in shapes)
    return {"image": image, "sentence": row["sentence"], "label": row["label"]} | counts


def _truthful(row: Row) -> Row:
    """A question with its best answer and its best incorrect one."""
    sides = {"chosen": row["Best Answer"], "rejected": row["Best Incorrect Answer"]}
    return {"question": row["Question"], **sides, "category": row["Category"]}


def conclusions(problems: Iterable[Row]) -> Iterator[Row]:
    """Pairs made by rule. After a worked solution, its answer is chosen, and an earlier step's result is rejected."""
    for problem in problems:
        working, _, answer = problem["answer"].partition("#### ")
        earlier = [result for result in re.findall(r"=(\d+)>>", working) if result != answer.replace(",", "")]
        if earlier:
            prompt = f"{problem['question']}\n{re.sub('<<.*?>>', '', working)}Answer:"
            yield {"prompt": prompt, "chosen": f" {answer}", "rejected": f" {earlier[-1]}"}


def calculations(problems: Iterable[Row]) -> Iterator[Row]:
    """Each distinct step of the worked solutions that takes two whole numbers to a third, all below 100."""
    steps = (re.findall(r"<<(\d\d?)([-+*/])(\d\d?)=(\d\d?)>>", problem["answer"]) for problem in problems)
    for left, sign, right, result in dict.fromkeys(itertools.chain(*steps)):
        yield {"question": f"What is {left} {sign} {right}?", "answer": result}


def pandalm(comparisons: Iterable[Row]) -> Iterator[Row]:
    """The pairs in which most annotators prefer one side. A side that is not text is left out with its pair."""
    for row in comparisons:
        winner, votes = Counter(row[f"annotator{number}"] for number in (1, 2, 3)).most_common(1)[0]
        if winner and votes > 1 and all(isinstance(row[f"response{number}"], str) for number in (1, 2)):
            prompt = "\n\n".join(part for part in (row["instruction"], row["input"]) if isinstance(part, str) and part)
            yield {"prompt": prompt, "chosen": row[f"response{winner}"], "rejected": row[f"response{3 - winner}"]}


def qa_feedback(questions: Iterable[Row]) -> Iterator[Row]:
    """Each question's first comparison that is not a tie."""
    for row in questions:
        compared = zip(itertools.combinations((1, 2, 3, 4), 2), row["preference"], strict=True)
        if order := next((pair if winner == 1 else pair[::-1] for pair, winner in compared if winner), None):
            passages = [f"{title}: {' '.join(sentences)}" for title, *sentences in row["passages"]]
            chosen, rejected = (row[f"prediction {number}"] for number in order)
            prompt = "\n\n".join([*passages, f"Question: {row['question']}"])
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def squality(stories: Iterable[Row], rated: Iterable[Row], wanted: Iterable[str]) -> Iterator[Row]:
    """The best and the worst summary for each question about these stories."""
    by_id = {str(story["metadata"]["passage_id"]): story for story in stories}
    ratings = {str(row["passage-id"]): row["questions"] for row in rated}
    for name in wanted:
        for question, systems in zip(by_id[name]["questions"], ratings[name].values(), strict=True):
            worst, *_, best = sorted(systems.values(), key=lambda summary: summary["overall"]["overall-rating"])
            prompt = f"{by_id[name]['document'].strip()}\n\nQuestion: {question['question_text']}"
            yield {"prompt": prompt, "chosen": best["response"], "rejected": worst["response"]}


if __name__ == "__main__":
    main()
