"""A worker's session with the host, which follows the host's commands one round at a time."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from functools import partial

from ._commands import Command, FinishCommand, TrainCommand, round_of
from ._early_stop import StopSignals, has_crashed, loop_has_ended
from ._error import Error, warn
from ._exchange import Exchange
from ._group import Channel
from ._overlap import OverlappedRound
from ._processes import Processes
from ._provenance import MetricProvenance
from ._round import Round, RoundSummary
from ._round_starter import RoundStarter
from ._transfer import WeightTransfer
from ._weights import Weights

_PROTOCOL_VERSION = 1
_DIFFERENCES_VERSION = 2


class Session:
    """The state of a worker's main process, from its first round to its exit."""

    def __init__(
        self, exchange: Exchange, weights: Weights, starter: RoundStarter, channels: list[Channel]
    ) -> None:
        self.is_leader: bool | None = None
        """Whether the host chose this worker as leader, or None until the job is finished."""
        self.is_abandoned = False
        """Whether the loop was dropped in mid-round without a `break`, as by an exception."""

        self._exchange = exchange
        self._weights = weights
        self._starter = starter
        self._processes = Processes(exchange, weights, channels)
        self._transfer = WeightTransfer(exchange, weights, self._processes)
        self._stop_signals = StopSignals()
        self._pid = os.getpid()
        self._provenance = MetricProvenance()
        self._saved_fingerprint: list[int] | None = None
        self._has_sent_ready = False
        self._has_stopped_early = False
        self._last_answered_round = 0

        # These fields describe the current round.
        self._round: Round | None = None
        self._command: TrainCommand | None = None
        self._overlap: OverlappedRound | None = None
        self._round_began = 0.0

    def next_round(self) -> Round | None:
        """Ends the round under way and begins the next. Returns None when the job is over."""
        if self._has_stopped_early:
            raise loop_has_ended()
        if self.is_leader is not None:
            return None
        self.is_abandoned = False
        if not self._has_sent_ready:
            self._send_ready()
        if self._round is not None:
            self._end_round(self._round)
        if self._round is None and not self._has_stopped_early:
            self._follow_commands()
        return self._round

    def stop_early(self) -> None:
        """Sends the steps made so far, and waits until the model holds the job's final average."""
        if self._round is None or not self._may_stop_early():
            return
        last_step = (self._round.number, self._round._steps_taken)
        local_fingerprint = self._weights.fingerprint()
        self._leave(self._end_round_early(self._round))
        # The last metrics describe the saved model if averaging has changed nothing.
        if local_fingerprint == self._saved_fingerprint:
            self._provenance.pop_reported_at(last_step)

    def end_at_exit(self) -> None:
        """Offers an unfinished round to the host at exit, and marks metrics of unsaved weights."""
        if os.getpid() != self._pid:
            return
        try:
            if not has_crashed() and self._may_stop_early():
                self._leave_at_exit()
        finally:
            self._transfer.close()
            if not has_crashed():
                self._processes.release()

    def _leave_at_exit(self) -> None:
        has_stopped_early = self._has_stopped_early or self._round is not None
        if self._round is not None:
            self._offer_last_round(self._round)
        # The metrics of the leader, or of rank 0, override those of the other workers, so a warning
        # from another worker would be a false alarm.
        if self.is_leader or os.environ["SCHEDHOST_RANK"] == "0":
            self._provenance.report_unsaved(self._exchange, has_stopped_early=has_stopped_early)

    def record_report(self, metrics: Mapping[str, float]) -> None:
        """Remembers which weights these metrics were measured on."""
        if self._round is not None:
            self._provenance.record_in_loop(metrics, (self._round.number, self._round._steps_taken))
        elif self.is_leader is not None and os.getpid() == self._pid:
            is_saved_model = self._weights.fingerprint() == self._saved_fingerprint
            self._provenance.record_after_loop(metrics, is_saved_model=is_saved_model)

    def _leave(self, summary: RoundSummary | None) -> None:
        """Sends the last result, if there is one, and waits for the final model."""
        self._has_stopped_early = True
        if summary:
            self._transfer.write_result()
        self._exchange.send("left", work=summary)
        self._wait_for_final_model()

    def _wait_for_final_model(self) -> None:
        """Ignores all commands but `finish`, and gives up if the process is told to stop."""
        last_tried: Command | None = None
        while self.is_leader is None and not self._stop_signals.has_arrived():
            command = self._exchange.latest_command()
            if command and command["type"] == "finish" and command != last_tried:
                last_tried = command
                if self._transfer.try_load(command):
                    self._finish(command)
            else:
                self._exchange.sleep_until_notified()

    def _finish(self, command: FinishCommand) -> None:
        self.is_leader = command["leader"]
        self._saved_fingerprint = self._weights.fingerprint()
        self._processes.tell("finish")
        self._transfer.close()

    def _offer_last_round(self, rnd: Round) -> None:
        """Offers the steps of an unfinished round, which the host takes if the exit code is 0."""
        # Only the host can tell whether these metrics turn out to describe the saved model.
        metrics = self._provenance.pop_reported_at((rnd.number, rnd._steps_taken))
        work = None
        checksum = None
        try:
            self._processes.meet_at_exit()
            summary = self._end_round_early(rnd)
            checksum = self._transfer.crc32()
            if summary:
                self._transfer.write_result()
                work = summary
        except Error as error:
            warn(f"the steps of this worker's last round cannot be used: {error}")
        self._exchange.send("exiting", work=work, crc32=checksum, metrics=metrics)

    def _may_stop_early(self) -> bool:
        """Returns False in a forked child, and in a process that a signal has told to stop."""
        return os.getpid() == self._pid and not self._stop_signals.has_arrived()

    def _send_ready(self) -> None:
        self._has_sent_ready = True
        self._processes.watch_frozen()
        self._exchange.send(
            "ready",
            protocol=_PROTOCOL_VERSION,
            differences=_DIFFERENCES_VERSION,
            trained=self._transfer.hashes(self._weights.trained),
            frozen=self._transfer.hashes(self._weights.frozen),
            frozen_bytes=self._weights.frozen_bytes,
            buffers=self._weights.buffers,
        )

    def _follow_commands(self) -> None:
        """Carries out the host's commands until one begins a round or finishes the job."""
        while True:
            command = self._exchange.next_command()
            if command["type"] == "share":
                self._transfer.write_initial_weights(command["frozen"])
                self._exchange.send("shared")
            # A restarted host may repeat the command for a round that has been answered.
            elif round_of(command) > self._last_answered_round:
                is_loaded = self._transfer.try_load(command)
                if is_loaded:
                    break
        if command["type"] == "finish":
            self._finish(command)
        else:
            self._overlap = None
            should_stop = partial(self._exchange.poll_for_round_after, command["round"])
            self._begin_round(command, should_stop)

    def _begin_round(self, command: TrainCommand, between_steps: Callable[[], bool]) -> None:
        self._command = command
        self._round = self._starter.start(
            command, between_steps=between_steps, agree_on_progress=self._processes.share_progress
        )
        self._round_began = time.monotonic()
        self._processes.begin_round(command, self._starter.script_seed)

    def _end_round(self, rnd: Round) -> None:
        """Sends the round's result. With `overlap`, it also begins the next round."""
        summary = self._close_round(rnd)
        if summary is None:
            return
        # A worker's processes cannot train without each other, so one `break` stops them all.
        if self._processes.has_any_stopped:
            self._leave(summary if self._has_usable_steps(rnd) else None)
            return
        assert self._command is not None
        next_settings = None if self._has_host_moved_on(rnd) else self._command["ahead"]
        if next_settings is None:
            self._transfer.send_result(summary)
            return
        sending = self._transfer.send_result_in_background(summary)
        self._overlap = OverlappedRound(rnd.number + 1, self._exchange, self._transfer, sending)
        command: TrainCommand = {
            **self._command,
            **next_settings,
            "round": rnd.number + 1,
            "step": self._command["step"] + summary["steps"],
            "counted": True,
        }
        self._begin_round(command, self._overlap.between_steps)

    def _end_round_early(self, rnd: Round) -> RoundSummary | None:
        """Ends the round early, and returns its summary if it has steps that can still count."""
        self._round = None
        self._processes.tell("leave")
        rnd._on_early_stop()
        if self._overlap:
            self._overlap.wait_until_idle()
        if self._has_host_moved_on(rnd):
            return None
        return self._close_round(rnd) if self._has_usable_steps(rnd) else None

    def _has_usable_steps(self, rnd: Round) -> bool:
        has_changed, non_finite = self._transfer.compare_with_start()
        # A script may stop because its loss is NaN. Such a result is not sent, because the host
        # fails a round that has no usable result.
        if non_finite is not None:
            warn(
                f"tensor {non_finite!r} is no longer finite, so this worker's steps in round "
                f"{rnd.number} are left out of the saved model"
            )
        return non_finite is None and (rnd._steps_taken > 0 or has_changed)

    def _close_round(self, rnd: Round) -> RoundSummary | None:
        """Closes a round. Returns its summary, or None if it built on a discarded result."""
        self._round = None
        seconds = time.monotonic() - self._round_began
        if self._overlap:
            seconds -= self._overlap.merge_seconds
            command = self._overlap.wait_for_average()
            if command is None:
                return None
            self._command = command
        self._last_answered_round = rnd.number
        summary = self._processes.summarize(rnd._summary(seconds))
        if self._starter.schedule:
            summary["schedule"] = self._starter.schedule.position()
        return summary

    def _has_host_moved_on(self, rnd: Round) -> bool:
        command = self._exchange.latest_command()
        return command is not None and round_of(command) > rnd.number
