"""Checks once that each worker meets a job's requirements, without blocking on a worker that does not answer.

A check is a function that runs on the worker. It returns a complaint (text that describes a problem), or
None.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from distributed import Client

from dpoly import __version__
from dpoly.engine.machine import card_name

# This expression gives the installed version of dpoly, or None. It is sent as text for `eval`, so that it
# also runs on a machine that does not have dpoly.
VERSION = "__import__('importlib.util').util.find_spec('dpoly') and __import__('dpoly').__version__"

Check = tuple[Callable[..., str | None], tuple[Any, ...]]


class _NoAnswer(Exception):
    """The worker could not be reached, so it has neither passed nor failed its checks."""


class Vetting:
    """Runs checks on workers and remembers the results. `patience` is the longest wait for them, in seconds."""

    def __init__(self, client: Client, patience: float) -> None:
        self._client, self._patience = client, patience
        self._checks: list[Check] = []
        # This maps the address of each worker that has the right version of dpoly to the name of its GPU.
        self.cards: dict[str, str] = {}
        # This maps a worker's address to the number of checks that it has been sent, and a future. The
        # future's result describes the first failed check, or is None if all passed.
        self._asked: dict[str, tuple[int, Future[str | None]]] = {}

    def add(self, check: Callable[..., str | None], *args: Any) -> None:
        self._checks.append((check, args))

    def forget_checks(self) -> None:
        """Drop the current job's checks and their failures. Workers that passed skip the next version check."""
        self._checks = []
        self._asked = {address: (0, asked) for address, (_, asked) in self._asked.items() if _passed(asked)}

    def verdicts(self, workers: Sequence[str], patient: bool) -> dict[str, str | None]:
        """Send the workers any outstanding checks, and return the results of those workers that have answered.

        A result describes the worker's problem, or is None if the worker passed. Newly sent checks are
        awaited for up to `patience` seconds if `patient` is true, and otherwise for 0.1 seconds.
        """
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
        """Run `checks` on one worker, after a check of its version if it is `new`. Return its problem, or None."""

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
    """Run the checks on a worker, and return the description of the first failure, or None.

    The checks run on a separate thread, because the worker's event loop must keep sending heartbeats.
    """
    for check, args in checks:
        try:
            if complaint := await asyncio.to_thread(check, *args):
                return complaint
        # Any error that stops a check would also stop the job, so it counts as a failed check.
        except Exception as error:
            return _failure(error)
    return None


def _failure(error: Exception) -> str:
    return f"could not be checked ({type(error).__name__}: {error})."


def version_complaint(version: str | None) -> str | None:
    """Return None if `version` is this process's version of dpoly, and otherwise a message for the user."""
    if version == __version__:
        return None
    has = f"has dpoly {version}" if version else "does not have dpoly"
    return f"{has}. Install dpoly {__version__} there, as on this machine."
