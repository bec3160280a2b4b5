"""The channel for one kind of activations. It decides what is compressed, alike on all ranks."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import paddle

from ..codecs.tokens import TokenCodec, Tokens, token_codec
from ..collectives.same_setup import agree_on_kernels
from ..collectives.tokens import Exchange, Started, job_for, run_in_chunks
from ..comm.flags import largest
from ..comm.timing import grown_until_slow, seconds_for
from ..comm.transport import Transport, gather_bytes
from ..config.names import AUTO
from ..log import say
from ..paddle_compat import tensors
from .channel import Channel
from .policy import Policy
from .tuner import pays

_FEWEST_BYTES = 4096
"""Below this, even a link of 200 Mbit would not repay the two launches."""
_MOST_TRIAL_BYTES, _TRIAL_RUNS = 16 << 20, 4
_CALLS_BEFORE_A_TRIAL = 2000
"""When a named codec is timed, for the closing line. By then the trial's bytes do not count."""
_CHOICES = None, False, True


class TrialTimes(NamedTuple):
    """The seconds of an exchange, for each byte that stock would send."""

    stock: float
    ours: float


class ActivationChannel(Channel):
    """Sends one of the `ACTIVATION_KINDS`, over any groups. `setting` is a codec or `auto`.

    No decision depends on what only some ranks know, or changes once it is made. So recompute
    finds what the first pass found.
    """

    def __init__(self, kind: str, setting: str, policy: Policy) -> None:
        super().__init__(kind, policy)
        self.setting, self.codec_name = setting, "int8" if setting == AUTO else setting
        self.chosen: dict[str, bool] = {}
        """Whether `auto` compresses, by the ranks of each group."""
        self._pays: dict[Any, bool] = {}
        """The same by group, once its ranks have agreed."""
        self._calls = Counter[Any]()
        self._times: TrialTimes | None = None
        self._timed_bytes = 0
        self.seconds_per_byte = 0.0

    def codec_for(self, width: int, dtype: Any, tokens: int | None) -> TokenCodec | None:
        """The codec for such tokens, or None if they travel as they are.

        `tokens` is None where their number differs between the ranks, as it does by routing.
        """
        if dtype not in tensors.ELEMENTS or not width or self.policy.is_warming_up:
            return None
        codec = token_codec(self.codec_name, width)
        return codec if is_worth_encoding(codec, dtype, tokens) else None

    def is_worth_it(self, transport: Transport, codec: TokenCodec, parts: Tokens) -> bool:
        """Whether to compress on this group. All its ranks ask together, for the same exchange."""
        group = transport.group
        self._calls[group] += 1
        if self.setting != AUTO:
            if self._calls[group] == 1:
                agree_on_kernels(parts[0][0], transport)
            elif self._calls[group] == _CALLS_BEFORE_A_TRIAL:
                self._try(transport, codec, parts[0][0].dtype, sum(count for _, count in parts))
            return True
        if group not in self._pays:
            self.choose(transport, codec, parts[0][0].dtype, sum(count for _, count in parts))
        return self._pays[group]

    def compresses_on(self, group: Any) -> bool:
        """`is_worth_it` for a pipeline, whose stages never ask together."""
        return self.setting != AUTO or self._pays.get(group, False)

    def choose(self, transport: Transport, codec: TokenCodec, dtype: Any, tokens: int) -> None:
        """Make `auto`'s choice for a group, unless one of its ranks has a saved one."""
        key = key_of(transport.group)
        with tensors.plain_ops():
            agree_on_kernels(self.device_of, transport)
            choice = _CHOICES[largest([_CHOICES.index(self.chosen.get(key))], transport)[0]]
        if choice is None:
            stock, ours = self._try(transport, codec, dtype, tokens)
            choice = pays(ours, stock)
            if 0 in transport.group.ranks and transport.rank == 0:
                way = self.codec_name if choice else "none"
                told = f"an exchange takes {ours / stock:.2f} of stock's time with int8"
                say(f"auto chose {way} for the {self.kind} activations: {told}")
        self.chosen[key] = self._pays[transport.group] = choice

    def resume(self, chosen: dict[str, bool], groups: list[Any]) -> None:
        """Take the saved choices. They count at once for `groups`, and else at the next call."""
        self.chosen = {**self.chosen, **chosen}
        self._pays = {one: self.chosen[key_of(one)] for one in groups if one in self._pays}

    def start(self, exchange: Exchange, codec: TokenCodec, transport: Transport) -> Started | None:
        """Start an exchange. Returns its task, or None if the group's calls block."""
        nbytes = codec.width * exchange.inputs[0][0].element_size()
        sent = exchange.bytes_sent(codec.nbytes, transport)
        self.note(exchange.inputs, codec, sent, sent * nbytes // codec.nbytes)
        if transport.blocks:
            run_in_chunks(exchange, codec, transport)
            return None
        return Started(job_for(exchange, codec, transport))

    def note(self, parts: Tokens, codec: TokenCodec, sent: int, stock: int) -> None:
        """Count tokens that are about to be encoded, and measure their error if that is due."""
        self.count_bytes(sent, stock)
        self.meter.begin(times_itself=False)
        if (observer := self.meter.observer()) and sent:
            with tensors.plain_ops():
                observer(*codec.packer_for(parts))

    def end_step(self) -> None:
        # Timing the calls themselves would count each wait for a slower rank as transfer.
        nbytes, self._timed_bytes = (
            self.stats.stock_bytes - self._timed_bytes,
            self.stats.stock_bytes,
        )
        if self._times and (self.setting != AUTO or any(self._pays.values())):
            self.stats.timed_steps += 1
            self.stats.seconds += nbytes * self._times.ours
        with tensors.plain_ops():
            super().end_step()

    def _try(self, transport: Transport, codec: TokenCodec, dtype: Any, tokens: int) -> TrialTimes:
        self._times = time_exchange(transport, codec, dtype, tokens)
        self.seconds_per_byte = self._times.stock
        return self._times


def is_worth_encoding(codec: TokenCodec, dtype: Any, tokens: int | None) -> bool:
    nbytes = codec.width * tensors.size_of(dtype)
    return codec.nbytes < nbytes and (tokens is None or tokens * nbytes >= _FEWEST_BYTES)


@tensors.with_plain_ops()
def time_exchange(transport: Transport, codec: TokenCodec, dtype: Any, tokens: int) -> TrialTimes:
    """Time an all-to-all of about that many tokens, as they are and encoded. All ranks call it."""
    ranks, token_bytes = transport.size, codec.width * tensors.size_of(dtype)
    (most,) = largest([min(tokens * token_bytes, _MOST_TRIAL_BYTES)], transport)

    def tokens_in(nbytes: int) -> int:
        return max(1, nbytes // token_bytes // ranks) * ranks

    def stock_seconds(nbytes: int) -> float:
        payload = tensors.zeros(tokens_in(nbytes) * token_bytes, paddle.uint8, paddle.zeros([1]))
        return seconds_for(
            lambda: transport.all_to_all(payload)[1].wait(), transport, runs=_TRIAL_RUNS
        )

    def encoded() -> None:
        incoming, task = transport.all_to_all(codec.encode(parts, count * codec.nbytes))
        task.wait()
        codec.decode(incoming, parts)

    nbytes, stock = grown_until_slow(stock_seconds, max(1, most))
    count = tokens_in(nbytes)
    parts = [(paddle.ones([count * codec.width], dtype), count)]
    sent = gather_bytes(count * token_bytes, ranks)
    return TrialTimes(stock / sent, seconds_for(encoded, transport, runs=_TRIAL_RUNS) / sent)


def key_of(group: Any) -> str:
    """A group's name in a saved state."""
    return " ".join(map(str, group.ranks))
