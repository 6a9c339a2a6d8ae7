"""A batch's output, which is all that a later run needs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

from bulkhead.batch.journal import Journal, Json
from bulkhead.batch.requests import ROW_PREFIX, BatchRequest
from bulkhead.errors import ConfigError
from bulkhead_render.inputs import shown

_ADVICE = "serve the model as it was, or name another output file"


class Results:
    def __init__(self, path: Path, wanted: Set[str], retry_errors: bool, mode: int = 0o600) -> None:
        """`wanted` are the ids of the input's rows, and `mode` is for a new file.

        Raises ConfigError rather than touch a file of another batch.
        """
        self.wanted = wanted
        self.done: set[str] = set()
        self.outcomes: Counter[str] = Counter()
        """How many rows are "answered", "cut" at a limit of tokens, or "failed"."""
        self.first_error = ""
        self._path = path
        self._fingerprints: set[str] = set()
        """Of the answers so far, and then of the server's models."""
        self._model_count = 1
        self._unmarked_models: set[str] = set()
        """Those that the answers without a fingerprint name."""
        self._journal = Journal(path, mode, ROW_PREFIX, "batch")
        try:
            self._journal.keep_only(list(self._kept_rows(retry_errors)))
        except BaseException:
            self._journal.close()
            raise

    @property
    def total(self) -> int:
        return len(self.wanted)

    @property
    def missing(self) -> int:
        return self.total - len(self.done)

    def check_server(self, fingerprints: Mapping[str, Sequence[str]]) -> None:
        """Raises ConfigError unless it would answer as the file's did. It has its workers' for each model's name."""
        if others := sorted(self._unmarked_models - fingerprints.keys()):
            raise ConfigError(f"{self._path} has answers of {shown(others[0])}, which is not this model; {_ADVICE}")
        for of_workers in fingerprints.values():
            self._check_fingerprints(set(of_workers), most=1)
        served = {fingerprint for of_workers in fingerprints.values() for fingerprint in of_workers}
        self._fingerprints |= served
        self._model_count = max(1, len(served))
        if served and not all(fingerprints.values()):  # a model that is down just now
            self._model_count += 1
        self._check_fingerprints(self._fingerprints, self._model_count)

    def write(
        self, request: BatchRequest, response: Json | None, error: Json | None, fingerprint: str | None = None
    ) -> None:
        """`fingerprint` is that of the engine that answered."""
        row = {"id": request.row_id, "custom_id": request.custom_id, "response": response, "error": error}
        if fingerprint and not error:
            self._fingerprints.add(fingerprint)
            self._check_fingerprints(self._fingerprints, self._model_count)
            row["system_fingerprint"] = fingerprint
        self._journal.append(row)
        self._count(row)

    def close(self) -> None:
        self._journal.close()

    def _check_fingerprints(self, fingerprints: Set[str], most: int) -> None:
        if len(fingerprints) > most:
            raise ConfigError(
                f"the answers in {self._path} would come from two models, or two settings of one (the system "
                f"fingerprints {' and '.join(sorted(fingerprints))}); {_ADVICE}"
            )

    def _kept_rows(self, retry_errors: bool) -> Iterator[range]:
        """Counts them, and gives their places in the file."""
        for row, place in self._journal.rows():
            if row["id"] not in self.wanted and not row.get("error"):
                raise ConfigError(
                    f"{self._path} has an answer for {shown(row.get('custom_id'))}, but that request has since been "
                    "changed or removed; name another output file, or delete the rows of all such requests"
                )
            if row["id"] in self.wanted and row["id"] not in self.done and not (row.get("error") and retry_errors):
                self._count(row)
                if fingerprint := row.get("system_fingerprint"):
                    self._fingerprints.add(fingerprint)
                elif not row.get("error") and (model := row["response"]["body"].get("model")):
                    self._unmarked_models.add(model)
                yield place

    def _count(self, row: Json) -> None:
        self.done.add(row["id"])
        if error := row.get("error"):
            name = "" if row["custom_id"] is None else f"{shown(row['custom_id'])}: "
            self.first_error = self.first_error or f"{name}{error['message']}"
        if error:
            self.outcomes["failed"] += 1
        else:
            self.outcomes["cut" if _is_cut(row["response"]["body"]) else "answered"] += 1


def _is_cut(body: Json) -> bool:
    by_choice = any(choice["finish_reason"] == "length" for choice in body.get("choices", ()))
    by_stop_reason = body.get("stop_reason") in ("max_tokens", "model_context_window_exceeded")
    return by_choice or by_stop_reason or body.get("status") == "incomplete"
