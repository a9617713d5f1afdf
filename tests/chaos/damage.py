"""Damage to the store and the cache, and a store that refuses. Nothing may be lost, and no worker stop."""

import contextlib
import json
import logging
import os
import shutil
from pathlib import Path

from occfm import Scorer
from tests.chaos.faults import Faults, fault
from tests.support.s3_stand_in import CREDENTIAL_ERRORS, StandInS3

_SIGNS_OF_DAMAGE = ("corrupt checkpoint", "damaged or missing")


class Damage(Faults):
    @fault
    def damage_chunk(self, shard):
        """Up to 100 bytes in one place, which parity mends."""
        worker, chunk = self._freeze_with_new_chunk(shard)
        data = bytearray(chunk.read_bytes())
        stripe_bytes = int.from_bytes(data[-8:], "little") // 64 + 1
        middle_of_stripe = stripe_bytes * self._random.randrange(64) + stripe_bytes // 2
        for at in range(middle_of_stripe, middle_of_stripe + self._random.randint(1, 100)):
            data[at] ^= 0xFF
        chunk.write_bytes(data)
        self._kill_with_cache(worker)
        self._await_log(f"{chunk} was damaged, and has been mended")

    @fault
    def lose_chunk(self, shard):
        """It is deleted or cut short, and must be rebuilt from an older checkpoint and Kafka."""
        worker, chunk = self._freeze_with_new_chunk(shard)
        if self._random.random() < 0.5:
            chunk.unlink()
        else:
            os.truncate(chunk, self._random.randrange(chunk.stat().st_size // 2))
        self._kill_with_cache(worker)
        self._await_log(f"{chunk} are damaged or missing")
        self._fleet.predicting(shard)

    @fault
    def wipe_cache(self, shard):
        """Under a successor that has downloaded its chunks."""
        worker, chunk = self._freeze_with_new_chunk(shard)
        self._kill_with_cache(worker)
        self._fleet.wait_for(lambda: list(self._cache.glob(f"*/{chunk.name}")), "the chunk's download")
        shutil.rmtree(self._cache, ignore_errors=True)
        self._fleet.await_checkpoint(shard)

    @fault
    def lose_delta(self, shard):
        """While it is down, the store loses its peer's next model delta, and damages an acknowledgement."""
        fleet = self._fleet
        deltas = self._home / f"shard-{1 - shard}/shares"
        worker = fleet.freeze_anywhere(shard)
        earlier = set(deltas.glob("*/*.safetensors"))
        fleet.kill(worker)
        new = fleet.wait_for(lambda: set(deltas.glob("*/*.safetensors")) - earlier, "a delta", every=0.01)
        min(new).unlink(missing_ok=True)
        (min(new).parent / "taken.json").write_bytes(self._random.randbytes(20))
        fleet.await_merges()

    @fault
    def lose_published(self, _):
        """The whole folder, or its snapshots. A new follower must soon find a model again."""
        logging.getLogger("occfm.scoring.follower").setLevel(logging.ERROR)  # Each failed try would warn.
        published = self._home / "published"
        self._fleet.wait_for(self._can_follow, "a published model")
        if self._random.random() < 0.5:
            shutil.rmtree(published, ignore_errors=True)
        for snapshot in published.glob("*/*.whole.safetensors"):
            snapshot.unlink(missing_ok=True)
        self._fleet.wait_for(self._can_follow, "a new snapshot", every=0.5)

    @fault
    def refuse_credentials(self, shard):
        """Successors reach the store through S3, which refuses all requests, or only those for chunks."""
        fleet = self._fleet
        refusal = self._random.choice(CREDENTIAL_ERRORS)
        refused_paths = self._random.choice(["/", "/chunks/", "/chunks/"])
        self._freeze_with_new_chunk(shard)
        with StandInS3(self._volume.path) as s3:
            options = {name: s3.options[name] for name in ("endpoint_url", "key", "secret")}
            flags = [f"--set=checkpoint.options.{name}={value}" for name, value in options.items()]
            s3.refusal = lambda path: refusal if refused_paths in path else None
            self._replace_workers(*flags, f"--set=checkpoint.store={s3.url}")
            fleet.wait_for(lambda: fleet.any_reports("store"), "the refusal to show")
            s3.refusal = lambda path: None
            fleet.predicting(*fleet.shards)
            fleet.await_checkpoint(shard)
            for worker in fleet.workers:
                log = worker.log.read_text(errors="replace")
                assert not any(sign in log for sign in _SIGNS_OF_DAMAGE), log
            self._replace_workers()

    @property
    def _home(self):
        return self._volume.path / self._deployment.application

    @property
    def _cache(self):
        return Path(self._deployment.settings["checkpoint.cache"])

    def _freeze_with_new_chunk(self, shard):
        """Returns the shard's worker, and a chunk that its newest checkpoint has and an older one lacks."""
        fleet = self._fleet
        while True:
            fleet.await_checkpoint(*fleet.shards)  # So that no recovery meets an earlier fault's damage.
            earlier = self._chunks_by_checkpoint(shard)[-1]
            self._extra_events(shard, 150, range(1000))
            fleet.wait_for(lambda seen=earlier: self._chunks_by_checkpoint(shard)[-1] - seen, "a chunk")
            worker = fleet.freeze_anywhere(shard)
            *older, newest = self._chunks_by_checkpoint(shard)
            if older and (new := newest - older[-1] - earlier):
                return worker, self._home / f"shard-{shard}/chunks" / min(new)
            fleet.thaw(worker)

    def _chunks_by_checkpoint(self, shard):
        found = []
        for checkpoint in self._fleet.finished_checkpoints(shard):
            with contextlib.suppress(FileNotFoundError, KeyError, ValueError):  # Pruned, or corrupted.
                found.append(set(json.loads((checkpoint / "manifest.json").read_bytes())["chunks"]))
        return found

    def _kill_with_cache(self, worker):
        """The cache goes first, or a successor would find sound copies there."""
        shutil.rmtree(self._cache, ignore_errors=True)
        self._fleet.kill(worker)

    def _replace_workers(self, *flags):
        fleet = self._fleet
        while fleet.workers:
            fleet.workers.pop().kill()
            fleet.kills += 1
        shutil.rmtree(self._cache, ignore_errors=True)
        fleet.replenish(*flags)

    def _await_log(self, text):
        self._fleet.wait_for(lambda: text in self._fleet.logs(), f"a worker to log that {text}", every=0.5)

    def _can_follow(self):
        with contextlib.suppress(TimeoutError):
            Scorer.follow(self._volume.path, self._deployment.application, timeout=0).close()
            return True
        return False
