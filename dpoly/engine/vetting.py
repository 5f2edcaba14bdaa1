"""Checking each worker once for what a job needs, without waiting on one that does not answer."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from distributed import Client

from dpoly import __version__
from dpoly.engine.machine import card_name

# Sent as text, so that it also runs where dpoly cannot be imported.
VERSION = "__import__('importlib.util').util.find_spec('dpoly') and __import__('dpoly').__version__"

Check = tuple[Callable[..., str | None], tuple[Any, ...]]


class _NoAnswer(Exception):
    """The worker is gone or silent, which is no verdict on it."""


class Vetting:
    def __init__(self, client: Client, patience: float) -> None:
        self._client, self._patience = client, patience
        self._checks: list[Check] = []
        self.cards: dict[str, str] = {}  # For each worker that has passed, this names its GPU.
        # For each worker, how many of the checks it has been sent, and its complaint once it has answered.
        self._asked: dict[str, tuple[int, Future[str | None]]] = {}

    def add(self, check: Callable[..., str | None], *args: Any) -> None:
        self._checks.append((check, args))

    def forget_checks(self) -> None:
        self._checks = []
        self._asked = {address: (0, asked) for address, (_, asked) in self._asked.items() if _passed(asked)}

    def verdicts(self, workers: Sequence[str], patient: bool) -> dict[str, str | None]:
        """The complaint against each worker that has answered, or None. With `patient`, answers are waited for."""
        loop, sent = self._client.loop.asyncio_loop, []  # type: ignore[union-attr]
        for address in workers:
            count, asked = self._asked.get(address, (0, None))
            count, asked = (0, None) if asked and asked.done() and asked.exception() else (count, asked)
            if asked is None or _passed(asked) and count < len(self._checks):
                asked = asyncio.run_coroutine_threadsafe(
                    self._vet(address, self._checks[count:], asked is None), loop
                )
                self._asked[address] = len(self._checks), asked
                sent.append(asked)
        wait(sent, self._patience if patient else 0.1)
        answered = ((address, *self._asked[address]) for address in workers)
        return {
            address: asked.result()
            for address, count, asked in answered
            if asked.done() and not asked.exception() and (asked.result() or count == len(self._checks))
        }

    async def _vet(self, address: str, checks: Sequence[Check], new: bool) -> str | None:
        async def run(function: Callable[..., Any], *args: Any) -> Any:
            answer = (await self._client.run(function, *args, workers=[address], on_error="return"))[address]
            if isinstance(answer, OSError):
                raise _NoAnswer
            return answer

        version = await run(eval, VERSION) if new else __version__
        answer = version if isinstance(version, Exception) else version_complaint(version)
        if new and not answer:
            self.cards[address] = await run(card_name)
        answer = answer or checks and await run(first_complaint, checks) or None
        return _failure(answer) if isinstance(answer, Exception) else answer


def _passed(asked: Future[str | None]) -> bool:
    return asked.done() and not asked.exception() and asked.result() is None


async def first_complaint(checks: Sequence[Check]) -> str | None:
    """This runs on a worker, and off its event loop, which must go on sending heartbeats."""
    for check, args in checks:
        try:
            if complaint := await asyncio.to_thread(check, *args):
                return complaint
        except Exception as error:  # Whatever stops a check would also stop the job.
            return _failure(error)
    return None


def _failure(error: Exception) -> str:
    return f"could not be checked ({type(error).__name__}: {error})."


def version_complaint(version: str | None) -> str | None:
    if version == __version__:
        return None
    has = f"has dpoly {version}" if version else "does not have dpoly"
    return f"{has}. Install dpoly {__version__} there, as on this machine."
