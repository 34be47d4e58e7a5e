"""Lets `tritune profile` run whole in this process, with simulated hosts in the place of agents."""

import machine
from simulated_host import SimulatedHost
from tritune.common.hardware import Hardware
from tritune.coordinator.checkpoint.contents import Journal
from tritune.coordinator.commands import profile
from tritune.coordinator.sweep import events
from tritune.coordinator.sweep.study import SubjectStudy


def use_hosts(monkeypatch, *models, seed=0):
    """Each model gets a hardware class of its own: cpu-2, cpu-4 and so on."""
    hosts = {f"agent-{number}": SimulatedHost(model, seed + 1000 * number) for number, model in enumerate(models)}
    hardware = {name: Hardware(cpu="simulated", cores=2 + 2 * number) for number, name in enumerate(hosts)}
    joins = [(0.0, events.SlotJoined(name, hardware[name])) for name in hosts]

    async def measure(options, subjects, checkpoint, *_):
        journal = Journal(checkpoint)
        studies = {subject.name: SubjectStudy(subject, journal) for subject in subjects}

        def answer(start, now):
            return hosts[start.slot].run(studies[start.subject].trial(start, hardware[start.slot])[0], now)

        log = machine.drive(list(studies.values()), journal, answer, 0, options.time_budget, surprises=joins)
        checkpoint.write(log.saved)
        return log.state, None

    monkeypatch.setattr(profile, "_measure", measure)
