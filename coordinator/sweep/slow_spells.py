"""Turns a slow spell that the controls found into records for the checkpoint and messages for the user. Pure."""

from tritune.coordinator import words
from tritune.coordinator.checkpoint.records import SlowHost, SlowSpell
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.controls import BRIEF_S, Finding
from tritune.coordinator.sweep.events import Tell


def records_of(campaign: Campaign, found: Finding) -> list[SlowHost | SlowSpell]:
    """Returns the records to save. A brief spell of other programs' work gets none, unless its readings are kept."""
    spell = found.spell
    records: list[SlowHost | SlowSpell] = []
    if _is_new_slow_host(found):
        records.append(SlowHost(campaign.study.sweep.scope, found.host, spell.slowdown, ()))
    if found.kept or spell.ended - spell.began > BRIEF_S or not spell.other_cores:
        records.append(_spell_record(campaign, found))
    return records


def messages_of(campaign: Campaign, found: Finding, now: float) -> list[Tell]:
    """Returns what to tell the user: that a host is left out, that the sweep waits, or that it measures again."""
    spell, record, messages = found.spell, _spell_record(campaign, found), []
    if _is_new_slow_host(found):
        text = (
            f"{found.host} is slower than its class: the control point takes {spell.slowdown:.2f} times as long "
            f"there. It is kept out of the ranking, and {found.retaken_in_all} of its measurements are taken back."
        )
        messages.append(Tell(text, "warn"))
    if found.is_new and not found.is_outlier and campaign.controls.is_waiting(found.host, now):
        messages.append(Tell(f"{found.host} {words.describe_trouble(record, 'is')}. Waiting a while for that to pass."))
    elif found.retaken and found.retaken_in_all and spell.is_over:
        count = words.plural(found.retaken_in_all, "reading")
        messages.append(Tell(f"{found.host} {words.describe_trouble(record)}. Measuring {count} again."))
    return messages


def _is_new_slow_host(found: Finding) -> bool:
    """Returns whether a host has just turned out slower than its class, with no other program to blame."""
    return found.is_new and found.is_outlier and not found.spell.other_cores


def _spell_record(campaign: Campaign, found: Finding) -> SlowSpell:
    spell, scope = found.spell, campaign.study.sweep.scope
    return SlowSpell(
        scope, campaign.hardware.class_id, found.host, spell.began, spell.ended, spell.slowdown, spell.other_cores,
        found.retaken_in_all, found.kept,
    )  # fmt: skip
