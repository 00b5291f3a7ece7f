"""Data sets on the Hugging Face hub."""

import hashlib
import re
import time
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from framework.config.data import SourceConfig
from framework.data.read.files import BATCH_ROWS, read_batches
from framework.data.read.raw_row import RawRow
from framework.errors import UserError, first_line
from framework.system.disk import cache_dir, writing

_TRUST_SECONDS = 600  # so that the ranks of one run ask the hub once between them
_COMMIT = re.compile(r"[0-9a-f]{40}")


def choose_split(splits: list[str], asked: str | None, evaluation: bool, setting: str) -> str:
    """The split to read: the one asked for, the usual one, or the only one."""
    usual = ("validation", "test") if evaluation else ("train",)
    for split in [asked] if asked else usual:
        if split in splits:
            return split
    if not asked and len(splits) == 1 and (evaluation or splits[0] not in ("validation", "test")):
        return splits[0]
    key = "data.eval_split" if evaluation else "data.split"
    raise UserError(f"{setting} has no split {asked or usual[0]!r}; set {key} to one of {', '.join(splits)}")


class HubSource:
    """A `DataSource` for one split of a hub data set, loaded through `datasets`."""

    def __init__(self, given: SourceConfig, setting: str, evaluation: bool, quiet: bool) -> None:
        self._given, self._setting, self._evaluation, self._quiet = given, setting, evaluation, quiet
        detail = ", ".join(filter(None, (given.subset, given.split)))
        self.name = f"{given.path} ({detail})" if detail else given.path

    def identity(self) -> Any:
        given = self._given
        # With no commit to go by, only `datasets` knows whether it has a copy, and its files' names tell which.
        version = self._commit or [file["filename"] for file in self._rows.cache_files]
        return [given.path, given.subset, given.split or self._evaluation, version]

    def raw_rows(self, columns: Collection[str], remarks: list[str]) -> Iterator[RawRow]:
        yield from read_batches(self._rows.with_format("arrow").iter(BATCH_ROWS), self.name, len(self._rows))

    @cached_property
    def _commit(self) -> str | None:
        """The revision's commit now or, where the hub cannot be asked, when it last could."""
        from huggingface_hub import HfApi
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        given = self._given
        memo = cache_dir("hub") / hashlib.sha256(f"{given.path}@{given.revision}".encode()).hexdigest()
        with writing(memo), FileLock(f"{memo}.lock"):
            noted = memo.read_text(errors="replace") if memo.exists() else ""
            known = noted if _COMMIT.fullmatch(noted) else None  # or the memo is damaged
            if known and time.time() - memo.stat().st_mtime < _TRUST_SECONDS:
                return known
            try:
                commit = HfApi().dataset_info(given.path, revision=given.revision, timeout=30).sha
            except RevisionNotFoundError as error:
                raise UserError(f"{self._setting} has no revision {given.revision!r}; check data.revision") from error
            except RepositoryNotFoundError as error:
                raise UserError(
                    f"{self._setting} is neither a file nor a data set that you can read on the hub; "
                    "check its spelling, or run `hf auth login` if it is private or gated"
                ) from error
            except Exception:  # offline, or any of the HTTP client's errors
                commit = known
                if not commit and (revision := given.revision):
                    commit = card.parent.name if (card := self._cached_card(revision)) else revision
                    if not _COMMIT.fullmatch(commit):
                        raise UserError(
                            f"{self._setting}: data.revision={revision} cannot be looked up while the hub is out of "
                            "reach; run task=prepare where it can be reached, or give the commit's full hash"
                        ) from None
            if commit:
                memo.write_text(commit)
            return commit

    @cached_property
    def _rows(self) -> Any:
        import datasets

        given, commit = self._given, self._commit
        hide_bars = self._quiet and datasets.is_progress_bar_enabled()
        if hide_bars:
            datasets.disable_progress_bars()
        try:
            rows = datasets.load_dataset(given.path, given.subset, split=given.split, revision=commit)
        except Exception as error:  # `datasets` raises a dozen kinds, its HTTP client's among them
            cause = " ".join(str(error).split("Example of usage")[0].split())[:400] or first_line(error)
            raise UserError(
                f"{self._setting} is not a file, and did not load from the hub ({cause}); "
                "check its spelling, data.subset, data.split and the connection"
            ) from error
        finally:
            if hide_bars:
                datasets.enable_progress_bars()
        if not given.split:
            rows = rows[choose_split(list(rows), None, self._evaluation, self._setting)]
        self._check_copy(rows)
        return rows

    def _check_copy(self, rows: Any) -> None:
        """Without the hub, `datasets` gives its latest copy, whatever was asked for. Raises UserError for another."""
        from huggingface_hub import DatasetCard

        found = Path(rows.cache_files[0]["filename"]).parent.name if rows.cache_files else ""
        if not _COMMIT.fullmatch(found):
            return
        copy = f"{self._setting}: the hub is out of reach, and the copy here is of"
        remedy = "run task=prepare where it can be reached"
        if self._commit not in (None, found):
            raise UserError(f"{copy} commit {found}, and not {self._commit}; {remedy}, or set data.revision={found}")
        if not self._given.subset and (card := self._cached_card(found)):
            subsets, name = DatasetCard.load(card).data.get("configs") or [], rows.config_name
            defaults = ["default", *(subset["config_name"] for subset in subsets if subset.get("default"))]
            if len(subsets) > 1 and name not in defaults:
                raise UserError(f"{copy} the subset {name!r}, which is not the default; {remedy}, or set data.subset")

    def _cached_card(self, revision: str) -> Path | None:
        """The card that `datasets` fetched when it loaded this revision. Its folder is named for the commit."""
        from huggingface_hub import try_to_load_from_cache

        card = try_to_load_from_cache(self._given.path, "README.md", revision=revision, repo_type="dataset")
        return Path(card) if isinstance(card, str) else None
