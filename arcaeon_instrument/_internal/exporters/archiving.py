"""Archiving a recorder's store while it runs."""

from contextlib import suppress

from arcaeon_instrument._internal.archive.upload import Archiver
from arcaeon_instrument._internal.exporters.periodic import PeriodicExporter, positive
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.store.bucket import Bucket
from arcaeon_instrument.errors import ArcaeonError


class ArchiveExporter(PeriodicExporter):
    """Does what the `archive` command does, every `every_seconds` and at shutdown, on a thread of its own."""

    _stops_last = True

    def __init__(
        self,
        recorder: Recorder,
        to: str,
        *,
        lock_for: str | None = None,
        lock_mode: str | None = None,
        without_lock: bool = False,
        every_seconds: float | None = None,
    ) -> None:
        super().__init__(recorder)
        self._bucket = Bucket(to, lock_for=lock_for, lock_mode=lock_mode, without_lock=without_lock)
        self._archiver = Archiver(recorder.store, self._bucket)
        self._start([self._work], positive("archive_every_seconds", every_seconds, 300))

    def _work(self, forced: bool) -> bool:
        store = self.recorder.store
        failures = []
        try:
            # Only signed rows are archived. Between forced rounds, the recorder signs them by itself.
            for writer in self.recorder.internal.writers if forced else ():
                with suppress(ArcaeonError):  # Another host may be the one that signs.
                    if store.newest(writer.namespace):
                        writer.checkpoint()
            if store.ledgers():
                failures = [f"{name}: {why}" for name, why in self._archiver.archive().failures.items()]
        except (ArcaeonError, OSError) as error:
            failures = [str(error)]
        return self._note_failures(f"Archiving to {self._bucket.url}", failures)
