"""The faults. Each starts from a worker that predicts and a standby, and makes sure of hitting its aim."""

import time


class Faults:
    def __init__(self, fleet, broker, volume, random):
        self._fleet, self._broker, self._volume, self._random = fleet, broker, volume, random

    def kill_at_random(self, worker):
        time.sleep(self._random.random())
        self._fleet.kill(worker)

    def kill_mid_step(self, worker):
        self._fleet.freeze_mid_step(worker)
        self._fleet.kill(worker)

    def kill_mid_checkpoint(self, worker):
        self._fleet.freeze_mid_checkpoint(worker)
        self._fleet.kill(worker)

    def kill_mid_recovery(self, worker):
        fleet, delay_s = self._fleet, self._random.random()
        while True:
            recovered = fleet.recoveries()
            fleet.kill(worker)
            worker = fleet.successor()
            time.sleep(delay_s)
            fleet.freeze(worker)
            if fleet.recoveries() == recovered:
                fleet.kill(worker)
                return
            delay_s /= 4  # Too late: this will be only one more kill.

    def zombie(self, worker):
        fleet = self._fleet
        self._random.choice([fleet.freeze, fleet.freeze_mid_step, fleet.freeze_mid_checkpoint])(worker)
        others = [other for other in fleet.workers if other is not worker]
        if self._random.random() < 0.5:
            fleet.predicting(among=others)
        else:  # It wakes while its successor is still taking over.
            fleet.successor(among=others)
        fleet.thaw(worker)

    def restart_broker(self, worker):
        self._broker.restart(gracefully=self._random.random() < 0.3)

    def fill_store(self, worker):
        # Pruning makes room again, so keep filling.
        self._store_outage(worker, keep_up=self._volume.fill)

    def write_protect_store(self, worker):
        self._volume.protect()
        self._store_outage(worker, keep_up=lambda: None)

    def corrupt_checkpoint(self, worker):
        fleet = self._fleet
        for _ in range(2):  # One to fall back on, and one to damage.
            fleet.await_checkpoint()
        worker = fleet.predicting()
        fleet.freeze(worker)
        victim = self._random.choice(sorted(fleet.finished_checkpoints()[-1].iterdir()))
        data = bytearray(victim.read_bytes())
        data[self._random.randrange(len(data))] ^= 0x80
        victim.write_bytes(data)
        fleet.kill(worker)
        fleet.predicting()
        assert f"{victim} is damaged" in fleet.logs(), "the damage was not reported"

    def _store_outage(self, worker, keep_up):
        """Predictions go on through it, and half of the time a successor must recover during it."""
        fleet = self._fleet
        fleet.wait_for(lambda: keep_up() or fleet.any_reports("store"), "a checkpoint to fail")
        if self._random.random() < 0.5:
            fleet.kill(worker)
        fleet.predicting()
        self._volume.mend()
        fleet.await_checkpoint()


KINDS = [name for name in vars(Faults) if not name.startswith("_")]
