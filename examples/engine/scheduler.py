"""Decides which tokens of which requests each step computes. It holds no tensors."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from .pages import PAGE_TOKENS, PagePool, pages_for


class Limits(NamedTuple):
    step_tokens: int
    """The token budget. A longer prompt is computed in chunks."""
    requests: int
    """That run at once. No more than `step_tokens`, so that each can decode in every step."""
    request_tokens: int
    """Of a prompt and its answer together."""
    pages: int


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    """The tokens whose keys and values are in the pages."""
    reused: int = 0
    """Those of them that an earlier request left there."""

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def pending(self) -> int:
        return len(self.prompt) + len(self.answer) - self.computed


class Chunk(NamedTuple):
    """A request's part in a step: one token while it decodes, or a piece of its prompt."""

    request: Request
    start: int
    end: int


def shared_prefix(step: list[Chunk]) -> int:
    """The leading tokens that are in the same pages for all requests, and come before all their queries."""
    if len(step) < 2:
        return 0
    columns = zip(*(chunk.request.pages for chunk in step), strict=False)
    shared = next((index for index, pages in enumerate(columns) if len(set(pages)) > 1), 0)
    return min(shared * PAGE_TOKENS, *(chunk.start for chunk in step))


class Scheduler:
    def __init__(self, limits: Limits, stops: list[int]) -> None:
        self.limits, self.stops, self.pool = limits, stops, PagePool(limits.pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def add(self, request: Request) -> None:
        most = min(self.limits.request_tokens, self.limits.pages * PAGE_TOKENS)
        if not request.prompt or not 1 <= request.max_new_tokens <= most - len(request.prompt):
            sizes = f"{len(request.prompt)} tokens and asks for {request.max_new_tokens} more"
            raise ValueError(f"the request has {sizes}; each must be at least 1, and their sum at most {most}")
        self.waiting.append(request)

    def _admit(self, request: Request) -> bool:
        """It takes all the pages that it may ever need, so no running request has to be put out for another."""
        found = self.pool.find(request.prompt[:-1])  # the last token is always computed, for its logits
        pages = self.pool.take(found, pages_for(len(request.prompt) + request.max_new_tokens))
        if pages is not None:
            request.pages = pages
            request.computed = request.reused = len(found) * PAGE_TOKENS
        return pages is not None

    def next_step(self) -> list[Chunk]:
        """Requests are served in order of arrival, so the budget goes first to those that decode."""
        budget = self.limits.step_tokens
        while self.waiting and len(self.running) < self.limits.requests:
            if sum(request.pending for request in self.running) >= budget or not self._admit(self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())
        step = []
        for request in self.running:
            if count := min(request.pending, budget):
                step.append(Chunk(request, request.computed, request.computed + count))
                budget -= count
        return step

    def finish_step(self, step: list[Chunk], next_tokens: list[int]) -> None:
        for (request, start, end), token in zip(step, next_tokens, strict=True):
            request.computed = end
            for index in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
                self.pool.publish(request.pages, index, request.tokens)
            if request.pending:
                continue  # its prompt goes on
            request.answer.append(token)
            if token in self.stops or len(request.answer) == request.max_new_tokens:
                self.running.remove(request)
                self.pool.release(request.pages)
