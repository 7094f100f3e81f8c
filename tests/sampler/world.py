"""A scheduler whose work is done on dicts, to show what each slot would attend to."""

import dataclasses
import itertools
from collections import defaultdict

from slicerl.devices.hardware import MeshShape
from slicerl.kernels.shapes import SHAPES
from slicerl.sampler import inputs
from slicerl.sampler.scheduler import Prefill, Scheduler
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Version

STOP = 0
OLD, NEW = Version(1, 0), Version(1, 1)
PIECES = [b"", b"a", b"</ans", b"wer>", b"wer> and", b"<", b"\xe2\x82", b"\xac"]
PAGE = 4


def detokenize(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


def sizes_with(**changes):
    sizes = SamplerSizes(
        mesh=MeshShape(1, changes.pop("dp_ranks", 1), 1),
        slots=4,
        widths=(4,),
        pages=64,
        page_tokens=PAGE,
        sequence_tokens=48,
        prompt_tokens=16,
        shapes=SHAPES["cpu"],
        prefill_tokens=8,
        prefill_sequences=2,
        prefill_budget=100,
        decode_steps=3,
        repeatable=False,
    )
    return dataclasses.replace(sizes, **changes)


class Cache:
    """An entry is its token, how and by which weights it was made, and the entry before it."""

    def __init__(self, sizes):
        self.sizes = sizes
        self.pages = defaultdict(lambda: [None] * PAGE)
        self.window = defaultdict(lambda: [None] * PAGE)
        self.states = {}

    def copy(self, copies):
        for copy in copies:
            self.pages[copy.target] = list(self.pages[copy.source])
            self.window[copy.window_target] = list(self.window[copy.window_source])

    def compute(self, chunks, how, version):
        """As in a batch, all tokens are stored before any attends."""
        for chunk in chunks:
            entry = _at(self.pages, chunk.page_table, chunk.start - 1) if chunk.start else None
            if self.sizes.states and chunk.start:
                assert self.states[chunk.source_state] is entry
            if self.sizes.repeatable and how == "prefill":
                assert chunk.start % self.sizes.delta_tokens == 0
            for position, token in enumerate(chunk.tokens, chunk.start):
                entry = token, how, version, entry
                number, offset = divmod(position, PAGE)
                self.pages[chunk.page_table[number]][offset] = entry
                if self.sizes.window:
                    self.window[chunk.window_table[number]][offset] = entry
            self.states[chunk.target_state] = entry
        for chunk in chunks if self.sizes.window else ():
            first = max(0, chunk.start + 1 - self.sizes.window)
            for position in range(first, chunk.start + len(chunk.tokens)):
                assert chunk.window_table[position // PAGE]
                stored = _at(self.window, chunk.window_table, position)
                assert stored is _at(self.pages, chunk.page_table, position)


def _at(pages, table, position):
    return pages[table[position // PAGE]][position % PAGE]


class World:
    """Does the scheduler's work on a cache whose entries name all that they were computed from."""

    def __init__(self, **changes):
        self.sizes = sizes_with(**changes)
        self.scheduler = Scheduler(self.sizes, [STOP], detokenize)
        self.caches = [Cache(self.sizes) for _ in range(self.sizes.dp_ranks)]
        self.version = OLD
        self.decoding = {}
        self.replies = {}
        self.in_flight = []
        self.last_tokens = {}

    def schedule(self, *requests):
        """Returns the start and the tokens of each prefill."""
        for asked in requests:
            self.scheduler.submit(asked)
        outputs = self.scheduler.schedule(self.version)
        for cache, output in zip(self.caches, outputs, strict=True):
            cache.copy(output.early_copies)
            for chunks in inputs.chunk_prefills(output.prefills, self.sizes):
                cache.compute(chunks, "prefill", self.version)
            cache.copy(output.late_copies)
            assert len(output.decodes) <= self.sizes.slots
        self.decoding = {it.request.episode: it for output in outputs for it in output.decodes}
        return [
            (prefill.start, prefill.tokens) for output in outputs for prefill in output.prefills
        ]

    def seen(self, seq):
        """The entries in its pages, each of which must have been made from those before it."""
        cache = self.caches[seq.dp_rank]
        entries = [entry for page in seq.pages for entry in cache.pages[page.index]]
        entries = entries[: seq.cached]
        for before, entry in itertools.pairwise([None, *entries]):
            assert entry[3] == before
        assert [entry[0] for entry in entries] == seq.tokens(0, seq.cached)
        return entries

    def say(self, episode, *tokens):
        seq = self.decoding[episode]
        self.seen(seq)
        steps = Prefill(
            page_table=seq.page_table,
            window_table=seq.window_table,
            start=seq.cached,
            tokens=[*seq.tokens(seq.cached, seq.cached + 1), *tokens[:-1]],
            source_state=seq.state.index,
            target_state=seq.own_state.index,
        )
        self.caches[seq.dp_rank].compute([steps], "decode", self.version)
        reply = self.scheduler.record(seq, list(tokens), [-1.0] * len(tokens), self.version)
        if reply:
            assert self.replies.setdefault(episode, reply) is reply
        return reply

    def decode(self, choose=lambda episode, index: 1):
        """One dispatch, in which `choose` gives each token of each reply."""
        for episode, seq in self.decoding.items():
            first = seq.cached + 1 - len(seq.request.tokens)
            steps = min(self.sizes.decode_steps, seq.remaining)
            tokens = [choose(episode, first + step) for step in range(steps)]
            self.say(episode, *(tokens[: tokens.index(STOP) + 1] if STOP in tokens else tokens))

    def decode_ahead(self, choose):
        """Launches a dispatch as the device would run it, and then records the one before."""
        by_rank = [
            [seq for seq in self.decoding.values() if seq.dp_rank == rank]
            for rank in range(self.sizes.dp_ranks)
        ]
        state = inputs.decode_state(by_rank, self.sizes.slots, self.sizes)
        launched, last_tokens = [], {}
        for rank, seqs in enumerate(by_rank):
            for slot, seq in enumerate(seqs):
                at = rank, slot
                token = state.token[at]
                if token == inputs.NO_TOKEN:
                    token = self.last_tokens[rank, state.previous_slot[at]]
                    if token == STOP:
                        launched.append((seq, [], self.version))
                        continue
                first = state.position[at] + 1 - len(seq.request.tokens)
                steps = range(min(self.sizes.decode_steps, state.remaining[at]))
                tokens = [choose(seq.request.episode, first + step) for step in steps]
                tokens = tokens[: tokens.index(STOP) + 1] if STOP in tokens else tokens
                window = state.window_pages[at] if self.sizes.window else None
                states = state.states[at] if self.sizes.states else (0, 0)
                fed = [token, *tokens[:-1]]
                work = Prefill(state.pages[at], window, state.position[at], fed, *states)
                self.caches[rank].compute([work], "decode", self.version)
                launched.append((seq, tokens, self.version))
                last_tokens[at] = tokens[-1]
            self.scheduler.launch(seqs)
        for seq, tokens, version in self.in_flight:
            logprobs = [-1.0] * len(tokens)
            if seq.pages and (reply := self.scheduler.record(seq, tokens, logprobs, version)):
                assert self.replies.setdefault(reply.episode, reply) is reply
        self.in_flight, self.last_tokens = launched, last_tokens

    def finish(self):
        while self.schedule() or self.decoding:
            self.decode()
