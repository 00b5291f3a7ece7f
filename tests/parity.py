"""Runs one case of the parity table, and the same steps in the reference."""

import json
from functools import partial

from framework.testing import assert_close, tiny_rows, train
from tests import reference

KINDS = {"sft": "completions", "kto": "labelled"} | dict.fromkeys(reference.ONLINE, "prompts")
GROUP = 4


def rows_for(algo):
    return tiny_rows(KINDS.get(algo, "pairs"))


def check(ranks, model, folder, algo, layout="", options=None, rows=None, lr=0.05, lora=False, evaluate=False, **how):
    """Two steps: four rows and then the two that are left; or, online, two passes over one generation."""
    rows, options = rows or rows_for(algo), options or {}
    overrides = [f"algo={algo}", f"optim.lr={lr}", *(f"algo.{key}={value}" for key, value in options.items())]
    online = algo in reference.ONLINE
    if online:
        overrides += [f"algo.num_generations={GROUP}", "algo.num_iterations=2", "generation.temperature=0.8"]
    if algo == "dapo":
        options = {"mask_truncated_completions": True} | options
    if lora:
        overrides.append("peft=lora")
    if evaluate and not online:
        folder.mkdir(exist_ok=True)
        (folder / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[1:]))
        # KTO's KL is taken over a batch, so there the reference's one batch must be ours too.
        overrides += [f"data.eval_path={folder / 'eval.jsonl'}", f"eval.batch_size={5 if algo == 'kto' else 2}"]
        how["eval_rows"] = rows[1:]
    actual = train(ranks, model, rows, folder, *overrides, *layout.split())

    stock = how.pop("stock", None) or reference.load(model)
    stock = reference.with_lora(stock) if lora is True else stock
    if online:
        batches = [reference.read_rollouts(folder / "run", GROUP)[1]] * 2
        loss, how["generates"] = reference.Online(algo, temperature=0.8, **options), {1}
    else:
        loss, batches = partial(reference.OFFLINE[algo], **options), [rows[:4], rows[4:]]
    expected = reference.train(stock, loss, batches, lr, **how)
    assert_close(actual, expected)
    return actual, expected
