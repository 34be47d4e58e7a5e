"""Lets `tritune profile` and `tritune pack` run whole in this process, with simulated hosts in the place of agents."""

import machine
from simulated_host import SimulatedHost
from tritune.common.hardware import Hardware
from tritune.coordinator.commands import measuring


def use_hosts(monkeypatch, *models, seed=0):
    """Each model gets a hardware class of its own: cpu-2, cpu-4 and so on."""
    hosts = (SimulatedHost(model, seed + 1000 * number) for number, model in enumerate(models))
    use_agents(monkeypatch, {Hardware(cpu="simulated", cores=2 + 2 * number): one for number, one in enumerate(hosts)})


def use_agents(monkeypatch, hosts):
    """`hosts` has what runs the trials, by its hardware."""
    slots = {f"agent-{number}": hardware for number, hardware in enumerate(hosts)}

    def answer(study, start, now):
        return hosts[slots[start.slot]].run(study.trial(start, slots[start.slot])[0], now)

    async def measure(options, rounds, checkpoint, *_):
        logs = machine.drive_rounds(rounds, answer, slots, options.time_budget)
        checkpoint.write([record for log in logs for record in log.saved])
        return logs[-1].state, None

    monkeypatch.setattr(measuring, "_measure", measure)
