"""The trainer: a model with its engine and optimizer, and the few calls from which every loop is made."""

import os
import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from framework.checkpoint import folders, store
from framework.checkpoint.identity import Identity, weights_digest
from framework.checkpoint.state import StoredState, read_state
from framework.checkpoint.store import Checkpoint
from framework.checkpoint.tensors import StoredTensors, describe, shapes_of, write_share
from framework.config.registry import plain_state
from framework.data.example import Example, Logps
from framework.errors import RankError, UserError, agreed, first_line, is_agreed, users_code
from framework.loss import Completions, Rollouts
from framework.model.export import export
from framework.model.loss_parameters import LossParameters, of_loss
from framework.model.routers import balancing_weight, check_routers
from framework.model.runner import ModelRunner
from framework.model.selfcheck import check_against_stock, check_balancing_loss, check_pictures
from framework.online.rewards import TrainerState
from framework.online.worker import RolloutWorker, open_worker, sampling_of
from framework.packing.packer import PackingCache
from framework.parallel.forest import Forest
from framework.parallel.mesh import Mesh, on_first
from framework.parallel.shard import Variant
from framework.system.disk import replace_text, writing
from framework.system.seeds import first_seed
from framework.training.accumulator import Sums
from framework.training.annotation import Scorer
from framework.training.checks import check_objective, check_rollouts
from framework.training.completion import Completion
from framework.training.engine import Engine, release_frozen, serve_frozen, start_deepspeed
from framework.training.following import Follower, LaggingWeights, lagging_weights
from framework.training.forward_backward import ForwardBackward
from framework.training.job import Job, TrainerSpec
from framework.training.kernel_choice import choose_kernel, describe_layers
from framework.training.loss_check import check_batch, check_modules, checked_loss, refuse_own_parameters
from framework.training.models import load_frozen, load_policy
from framework.training.objective import Loss, Objective, call_argument
from framework.training.optimizer import check_optimizer
from framework.training.rows import RowReader, Rows, digest
from framework.training.teachers import TeacherPrompts, Teachers

Place = str | os.PathLike[str]


class Trainer:
    """A policy, its engine and its optimizer; and, once a call asks for them, a reference, teachers and a generator.

    It is SPMD: every rank makes the same calls on the same rows, the trainer divides the work, and every rank gets the
    whole result. A mistake in a call raises UserError on all ranks, and changes nothing.
    """

    def __init__(
        self,
        spec: TrainerSpec,
        mesh: Mesh,
        note: Callable[[str], None],
        trains: bool = True,
        already_trained: Collection[str] = (),
        keeping: Container[int] = (),
    ) -> None:
        """Loads the policy. Without `trains` it gets no optimizer. The last two are as for `load_policy`."""
        self.spec, self.mesh, self.config = spec, mesh, spec.config
        self.step = 0  # the calls of `optim_step` so far
        self.balancing = balancing_weight(spec.source.text_config)  # the weight of the routers' loss
        self.count_flops: Callable[[Sequence[tuple[Forest, int]]], float] | None = None  # of packs, with their targets
        self._note, self._rows, self._packings = note, RowReader(spec, note), PackingCache()
        self._packer = spec.packer(mesh)
        self.scorer = Scorer(self)
        self._lagging: Mapping[str, LaggingWeights] = {}  # of a reference and a teacher that follow the policy
        self._draws = 0  # the calls of `sample` so far
        self._backwards = 0  # the calls of `forward_backward` since the last update
        self._unusable: str | None = None  # why, once no more passes can run
        self.borrower: str | None = None  # who has the trainer between two steps of a run
        self.before_sampling: Callable[[], None] = lambda: None  # a run finishes here what it samples in the background
        self._closed, config = False, spec.config
        start_deepspeed()
        kernel = choose_kernel(spec, mesh, note)
        if trains:
            check_optimizer(config.optim, mesh.device)
        self.policy = load_policy(spec, mesh, already_trained, keeping)
        self.policy.kernel, module = kernel, self.policy.module
        if builders := (spec.objective if isinstance(spec, Job) else Objective.load(config.algo)).builders:
            warmup = config.algo.critic_warmup
            module.loss = LossParameters(builders, module.head.weight, mesh, config.train.seed, warmup)
        with ExitStack() as closing:
            if trains:
                self.engine = Engine(self.policy, config.zero, config.optim, config.algo.critic_lr)
                closing.callback(self.engine.close)
                self._lagging = lagging_weights(spec, self.policy, self.engine.partition)
            else:
                serve_frozen(self.policy, config.zero)
            if config.model.startup_check:
                check_against_stock(self.policy)
            if config.model.startup_check and self.balancing:
                check_balancing_loss(self.policy)
            if spec.has_pictures:
                check_pictures(self.policy, self.policy)
            check_routers(self.policy)
            self._closing = closing.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def rank(self) -> int:
        return self.mesh.rank

    @property
    def tokenizer(self) -> Any:
        return self.spec.vocabulary.tokenizer

    def forward_backward(
        self, rows: Rows, loss: Loss | Objective = "sft", weight: float = 1.0, **options: Any
    ) -> dict[str, float]:
        """Adds `weight` times the gradient of a loss on these rows, and gives the loss and its metrics.

        Rows are dicts as in a file, or `Example`s. The loss is a name or a function, and `options` are its own. Each
        call is normalised over its own rows.
        """
        objective, examples, statistic = self._agreed_loss("forward_backward", rows, loss, options, weight)

        def backward(share: Tensor) -> None:
            self.engine.backward(share * float(weight))

        sent, began = self.mesh.sp_bytes_sent, time.perf_counter()
        if (tower := self.policy.tower) is not None:
            tower.pictures_trained = 0
        with self._passing(), self._own_noise() if self.config.has_dropout else nullcontext():
            balancing = 0.0 if self.engine.warming_up else self.balancing
            own = self.passes(objective, examples).train(examples, statistic, backward, balancing)
        self._backwards += 1
        if self.mesh.device.type == "cuda":  # the host runs ahead of the device
            torch.cuda.current_stream().synchronize()
        costs = {"sp_bytes_sent": self.mesh.sp_bytes_sent - sent, f"seconds/{self.rank}": time.perf_counter() - began}
        if tower is not None:
            costs["images"] = tower.pictures_trained
        if self.count_flops is not None and self.mesh.sp.index == 0:
            costs["flops"] = self.count_flops(own.packs)
        try:
            sums = own.reduce(self.mesh, costs)
        except UserError as error:
            self._drop_gradient()
            error.args = (f"{error}. The gradient since the last optim_step has been dropped",)
            raise
        seconds = [sums.costs.pop(f"seconds/{rank}") for rank in range(self.mesh.world.size)]
        counts = {"tokens": sums.tokens, "unshared_tokens": own.unshared_tokens, "trained_tokens": own.trained_tokens}
        times = {"time/forward_backward": max(seconds), "time/waiting": max(seconds) - sum(seconds) / len(seconds)}
        return {**counts, **sums.costs, **times, **sums.means()}

    def forward(self, rows: Rows, loss: Loss | Objective = "sft", **options: Any) -> dict[str, float]:
        """The loss and its metrics on these rows, with no gradient."""
        return self.sums(rows, loss, **options).means()

    def optim_step(self, lr: float | None = None, scale: float = 1.0) -> dict[str, float]:
        """Clips the gradient, updates the weights, and clears it. One that is not finite is only cleared.

        The rate is `lr`, by default `optim.lr`, times `scale`. Other parameters' rates keep their ratio to it.
        """
        with self._agreeing("optim_step") as shared:
            if not self._backwards:
                raise UserError("optim_step has no gradient to apply; call forward_backward first")
            base = self.config.optim.lr
            rate, factor = call_argument("lr", base if lr is None else lr, 0.0), call_argument("scale", scale, 0.0)
            shared += rate, factor
        if base:
            rate, factor = base, factor * (rate / base)
        with self._passing():
            norm = self.engine.step(rate, factor)
            for weights in self._lagging.values():
                weights.after_step(self.step + 1)
        self.step, self._backwards = self.step + 1, 0
        if self.policy.tower is not None and self.policy.tower.remembered is not None:
            self.policy.tower.remembered.clear()
        return {"grad_norm": norm, "lr": rate * factor}

    def logprobs(self, rows: Rows, temperature: float | None = None) -> list[list[Logps]]:
        """For each row, an array for each of its continuations: the log-probs of its trained tokens.

        They are taken at `temperature`, by default `generation.temperature`, as those of samples are.
        """
        wanted = self.config.generation.temperature if temperature is None else temperature
        objective, examples = self._agreed_reading("logprobs", rows, wanted)
        with self._passing():
            return self.passes(objective, examples).logprobs(examples)

    def values(self, rows: Rows) -> list[list[Logps]]:
        """As `logprobs`, but the outputs of the head that the loss of `algo` has, such as PPO's values."""
        if not (width := Objective.load(self.config.algo).value_columns):
            raise UserError("`values` needs a loss with a head; open the trainer with algo=ppo, or your algo.loss")
        objective, examples = self._agreed_reading("values", rows)
        with self._passing():
            scored = self.scorer.with_old(examples, replace(objective, value_columns=width))
        return [[c.streams["old_values"] for c in example.continuations] for example in scored]

    def sample(self, rows: Rows, n: int = 1, seed: int | None = None, **sampling: Any) -> list[list[Completion]]:
        """For each prompt row, `n` samples from the present weights. They do not depend on the layout.

        `sampling` may set `max_new_tokens`, `temperature`, `top_p`, `top_k`, `min_p`, `stop` and `constraint`, which
        are otherwise those of `generation`. Each call draws anew, unless it is given a `seed`.
        """
        with self._agreeing("sample") as shared:
            self._require_language_model("sample")
            config, count = self.config.sampling_with(sampling), int(call_argument("n", n, 1, whole=True))
            if "worker" not in vars(self) or sampling.keys() & {"top_k", "min_p", "constraint"}:
                check_rollouts(replace(self.spec, config=config))
            origin = (6, self._draws) if seed is None else (7, int(call_argument("seed", seed, 0, whole=True)))
            how = sampling_of(config, self.spec.vocabulary)
            how = replace(how, temperature=0.0) if sampling.get("temperature") == 0 else how
            prompts, longest = self._rows.prompts(rows, how.max_new_tokens), self.spec.longest_sample
            if (needed := max((len(e.prompt) for e in prompts), default=0) + how.max_new_tokens) > longest:
                raise UserError(
                    f"a prompt and its sample may have {needed:,} tokens, and this run's generator was started for its "
                    f"own, of up to {longest:,}; shorten the prompt, or lower max_new_tokens"
                )
            shared += digest(prompts), origin, count, sorted(sampling.items())
        if not prompts:
            return []
        self.before_sampling()
        seeds = [first_seed(config.train.seed, *origin, place) for place in range(len(prompts))]
        play = self.spec.plays.bare if self.borrower else None  # a run's rewards and agents are for its own rows
        groups, _ = self.worker.sample(prompts, seeds, count, how, TrainerState(self.step, 0, 0.0), play)
        self.worker.release()
        self._draws += seed is None
        return [[Completion.of(group, rollout) for rollout in group.rollouts] for group in groups]

    def save(self, path: Place, state: Mapping[str, Any] | None = None) -> None:
        """Writes a checkpoint, which opens in any layout, in the place of any that is there.

        It holds the weights, the optimizer's state, and `state`, which `load` gives back. It holds no gradient.
        """
        with self._agreeing("save") as shared:
            own = plain_state(state or {}, "`state`")
            shared.append(folder := self._destination("save", path, folders.is_checkpoint))
        identity = Identity.of_config(self.config)
        contents = {"model.path": self._base_digest} if self._base_digest else {}
        manifest = {"progress": {"step": self.step}, **vars(replace(identity, contents=contents))}
        self.write_checkpoint(folder, manifest, {"script": own})
        if not on_first(self.mesh.world, lambda: all(map(Path.exists, Checkpoint.open(folder).tensor_files))):
            raise UserError(f"{folder} lacks some ranks' files; save again, to a disk that all nodes share")

    def load(self, path: Place) -> dict[str, Any]:
        """Takes up a checkpoint, or a run's last, and gives the `state` that was saved. A gradient is dropped."""
        with self._agreeing("load") as shared:
            shared.append(given := str(_as_path(path)))
        paths = on_first(self.mesh.world, lambda: store.named(given, "path"))
        checkpoint = store.first_intact(paths, self.mesh.world, self._note)
        checkpoint.check_shapes(shapes_of(self._stored_in(checkpoint)))
        checkpoint.check_base(self.config, lambda: self._base_digest)
        theirs, ours = checkpoint.manifest["config"]["optim"], self.config.optim
        if not (same_optimizer := (theirs["name"], theirs["momentum"]) == (ours.name, ours.momentum)):
            self._note(f"{checkpoint.path} was saved with another optimizer, so this one's state starts anew")
        return dict(self.restore(checkpoint, same_optimizer).get("script", {}))

    def export(self, path: Place) -> None:
        """Writes the model as transformers loads it, or its adapter as PEFT does, in the place of any that is there."""
        with self._agreeing("export") as shared:
            shared.append(folder := self._destination("export", path, folders.is_whole))
        self.write_model(folder)

    def close(self) -> None:
        """Stops the generator, and frees the engine."""
        self._closed = True
        self._closing.close()

    # What follows serves Longrein's own tasks, whose examples need no reading and whose objective is loaded once.

    def summary(self) -> str:
        """The layout and the dtypes, in words."""
        config, mesh, dtype = self.config, self.mesh, str(self.policy.dtype).removeprefix("torch.")
        stage = self.engine.partition.stage if hasattr(self, "engine") else config.zero.stage
        return (
            f"ranks: {mesh.world.size} on {mesh.device.type}, as {mesh.dp_size} data-parallel x {mesh.sp.size} "
            f"sequence-parallel (sp={config.sp.name}); ZeRO stage {stage}; "
            f"packs of {self._packer.budget} tokens\n"
            f"dtypes: weights and compute {dtype}; master weights, gradient sums and optimizer state float32\n"
            f"{describe_layers(self.policy)}"
        )

    @contextmanager
    def lent(self, borrower: str) -> Iterator[None]:
        """Surrounds a user's code in a run, which may make any call but those that take or undo a step. Collective.

        Its end counts as a call, so a rank that makes one which the others do not, or that fails, leaves none waiting.
        """
        self.borrower, failure = borrower, None
        try:
            yield
        except UserError as error:
            if is_agreed(error):
                raise
            failure = error
        finally:
            self.borrower = None
        with self._agreeing(f"nothing more in {borrower}"):
            if failure is not None:
                raise failure

    def passes(self, objective: Objective, examples: Sequence[Example] = ()) -> ForwardBackward:
        """The passes of an objective, in packs that have room for the largest of these examples."""
        sp, packer = self.config.sp, replace(self._packer, budget=self.spec.pack_budget(self.mesh, examples))
        room = packer.budget // self.mesh.sp.size
        variant = Variant(sp.name, sp.heads_k_stride, sp.backend, self.policy.kernel, packer.pairs_per_token, room)
        teachers = self.teachers if objective.teacher else None
        return ForwardBackward(self.policy, objective, variant, packer, self._packings, teachers)

    def sums(self, rows: Rows, loss: Loss | Objective, **options: Any) -> Sums:
        """What `forward` gives, as sums that can be added to those of other rows."""
        objective, examples, statistic = self._agreed_loss("forward", rows, loss, options)
        with self._passing():
            own = self.passes(objective, examples).measure(examples, statistic)
        return own.reduce(self.mesh)

    @cached_property
    def reference(self) -> ModelRunner:
        """The model that a loss compares the policy with: the policy under its starting adapter, or a frozen one."""
        spec = self.spec
        if self.config.reference.moves or "reference" in self._lagging:
            return Follower(self.policy, self._lagging.get("reference"))
        if self.config.reference_in_policy and (spec.keeps_start or spec.source.stored_adapter is None):
            return self.policy  # under a new adapter, or one that is never trained
        return self._frozen(load_frozen(spec, self.policy, spec.reference_source(), self.config.model))

    @cached_property
    def teachers(self) -> Teachers:
        """The teachers, which ZeRO-3 shards as it does the policy."""
        spec, teacher = self.spec, self.config.teacher
        settings = teacher.settings(self.config.model)
        sources = spec.teacher_sources().items()
        models = {name: self._frozen(load_frozen(spec, self.policy, source, settings)) for name, source in sources}
        models |= {name: Follower(self.policy, self._lagging.get("teacher")) for name in teacher.from_policy}
        return Teachers(models, teacher.column, TeacherPrompts(spec, self.mesh.world, self._note))

    @cached_property
    def worker(self) -> RolloutWorker:
        """The rollout worker, with the generator, the rewards and any agent."""
        spec, scoring = self.spec, Objective(Rollouts, temperature=self.config.generation.temperature)

        def logprobs(examples: Sequence[Example]) -> list[list[Logps]]:
            return self.passes(scoring, examples).logprobs(examples)

        opening = open_worker(
            self.config, spec.vocabulary, self.policy, spec.longest_sample, logprobs, self._note, spec.plays
        )
        return self._closing.enter_context(opening)

    def write_checkpoint(self, folder: Path, manifest: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Saves the tensors, these entries of the manifest, and rank 0's `state`."""
        state = {**state, "draws": self._draws} if self._draws else state
        partition, stored = self.engine.partition, StoredState(state if self.rank == 0 else {})

        def write(partial: Path) -> Iterator[Path]:
            yield from write_share(partition, partial)
            yield from stored.write(partial) if self.rank == 0 else ()

        of_the_model = {
            "vocabulary": store.stored_vocabulary(self.spec.vocabulary),
            "dtype": str(self.policy.dtype).removeprefix("torch."),
            "tensors": describe(partition),
            "classifier": self.spec.source.classifier,
            "loss_steps": 0 if (owned := self.policy.module.loss) is None else owned.steps,
        }
        store.save(folder, {**manifest, **of_the_model}, write, self.mesh.world)

    def restore(self, checkpoint: Checkpoint, optimizer: bool = True) -> dict[str, Any]:
        """Loads a checkpoint's weights and, with `optimizer`, that one's state. Gives the `state` that it holds."""
        tensors = checkpoint.manifest["tensors"]
        self._drop_gradient()
        with self._passing():
            absent = self.engine.partition.parameters.keys() - checkpoint.shapes.keys()
            stored = StoredTensors(checkpoint.tensor_files, absent)
            updates = tensors["updates"], tensors.get("loss_updates", 0)
            stored.restore(self.engine.partition, tensors["slots"] if optimizer else [], *updates)
        if (owned := self.policy.module.loss) is not None:
            new = sorted(filter(of_loss, absent))
            owned.steps = 0 if new else checkpoint.manifest.get("loss_steps", 0)
            if new:
                self._note(f"{checkpoint.path} does not hold {', '.join(new)}, so their training starts here")
        self.step = checkpoint.step
        if "worker" in vars(self):
            self.worker.forget_weights()
        state = read_state(checkpoint)
        self._draws = state.get("draws", 0)
        return state

    def write_model(self, folder: Path, texts: Mapping[str, str] | None = None) -> None:
        """Exports the model, with these files beside it. `folder` keeps its earlier model until this one is whole."""
        new = folders.staging(folder)

        def promote() -> None:
            with writing(folder):
                for name, text in (texts or {}).items():
                    replace_text(new / name, text)
                folders.promote(folder, new)

        with writing(folder):
            export(self.policy, self.spec.vocabulary, new, self.config.peft.merge)
        on_first(self.mesh.world, promote)

    @contextmanager
    def _agreeing(self, call: str) -> Iterator[list[Any]]:
        """Begins a call. Inside, each rank checks the arguments, and lists what must be the same on all. Collective.

        If any rank's check fails, or the lists differ, all ranks raise the error.
        """
        if self._closed or (self._unusable and call not in ("save", "export")):
            raise UserError(self._unusable or f"{call} was called after the trainer was closed; open a new one")
        if self.borrower and call in ("forward_backward", "optim_step", "load"):
            raise UserError(
                f"{self.borrower} called {call}, but the run takes the steps; add a loss with algo.also, or write "
                "your own loop with framework.Trainer"
            )
        mine: Any = [call]
        try:
            yield mine
        except (UserError, RankError) as error:
            mine = error
        first, *_ = everyone = self.mesh.world.gather_objects(mine)
        for failure in (theirs for theirs in everyone if isinstance(theirs, Exception)):
            raise agreed(failure)
        for rank, theirs in enumerate(everyone[1:], 1):
            if theirs != first:
                how = f"were given different rows or arguments for {call}"
                how = how if theirs[0] == first[0] else f"called {first[0]} and {theirs[0]}"
                raise agreed(
                    UserError(
                        f"ranks 0 and {rank} {how}; every rank must make the same calls on the same rows, which the "
                        "trainer divides among them, so seed whatever chooses them alike"
                    )
                )

    def _agreed_loss(
        self, call: str, rows: Any, loss: Loss | Objective, options: Mapping[str, Any], weight: float = 1.0
    ) -> tuple[Objective, Sequence[Example], Tensor | None]:
        """A call's objective, its annotated examples and their statistic."""
        with self._agreeing(call) as shared:
            if isinstance(loss, Objective):
                check_modules(objective := loss, self.policy.module.loss)
                shared += [(e.source, e.row, len(e.prompt)) for e in rows]
            else:
                objective = checked_loss(Objective.for_call(self.config, loss, options))
                refuse_own_parameters(objective)
                check_modules(objective, self.policy.module.loss)
                rows = self._rows.for_loss(rows, objective)
                self.policy.routers.check(rows)
                check_objective(self.spec, objective, len(rows), loaded=vars(self).keys())
                plain = {name: value for name, value in options.items() if isinstance(value, str | int | float | None)}
                shared += objective.algo.name, call_argument("weight", weight), plain, digest(rows)
        examples, statistic = self.scorer.annotated(rows, objective)
        if objective.checks_batches:
            with self._agreeing(call), users_code("the loss failed") if objective.of_call else nullcontext():
                check_batch(objective, examples, statistic)
        return objective, examples, statistic

    def _agreed_reading(self, call: str, rows: Rows, temperature: float = 1.0) -> tuple[Objective, list[Example]]:
        """The examples of a call that only reads the policy, and an objective without a loss to read them by."""
        with self._agreeing(call) as shared:
            self._require_language_model(call)
            temperature, examples = call_argument("temperature", temperature, 1e-6), self._rows.for_logprobs(rows)
            self.policy.routers.check(examples)
            shared += temperature, digest(examples)
        return Objective(Completions, sums_tokens=True, temperature=temperature), examples

    def _destination(self, call: str, path: Place, replaceable: Callable[[Path], bool]) -> Path:
        """The folder that a call is to write, if nothing would be lost there but an earlier one of its kind."""
        folder, source = _as_path(path), self.spec.source
        read = {source.path, source.adapter, self.config.reference.path, *self.config.teacher.paths.values()}
        if folder.resolve() in {Path(model).resolve() for model in read if model}:
            raise UserError(f"{folder} holds a model that this trainer reads; {call} to another folder")
        if not (folders.is_vacant(folder) or replaceable(folder)):
            raise UserError(f"{folder} holds something else than {call} writes; give another folder")
        return folder

    def _stored_in(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        """The parameters that a checkpoint must have. A run on text has no tower, and ours will do until it moves."""
        spare = set(self.policy.tower.weights) if self.policy.tower and not self.step else set()
        trained = self.engine.partition.parameters.items()
        return {name: value for name, value in trained if name in checkpoint.shapes or value not in spare}

    def _drop_gradient(self) -> None:
        if self._backwards:
            self.engine.drop_gradient()
            self._backwards = 0

    @contextmanager
    def _passing(self) -> Iterator[None]:
        """Surrounds work that cannot be taken up again if it is cut short, as by Ctrl-C or a lack of memory."""
        try:
            yield
        except BaseException as error:
            self._unusable = (
                f"an earlier call was cut short in the middle ({first_line(error)}); `save` what has been trained, and "
                "load it into a new trainer"
            )
            raise

    @contextmanager
    def _own_noise(self) -> Iterator[None]:
        """Seeds dropout by the step, the call and the rank, and leaves the script's own generator as it was."""
        with torch.random.fork_rng([self.mesh.device] if self.mesh.device.type == "cuda" else []):
            torch.manual_seed(first_seed(self.config.train.seed, 8, self.step, self._backwards, self.rank))
            yield

    def _frozen(self, model: ModelRunner) -> ModelRunner:
        self._closing.callback(release_frozen, model)
        return model

    def _require_language_model(self, call: str) -> None:
        if self.spec.source.classifier:
            raise UserError(f"{call} needs a language model, and algo={self.config.algo.name} has loaded a classifier")

    @cached_property
    def _base_digest(self) -> str | None:
        return on_first(self.mesh.world, lambda: weights_digest(self.spec.source))


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UserError(f"{path!r} is not a path; give a folder")
    return Path(path).expanduser().absolute()
