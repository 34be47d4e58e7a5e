"""What a release has stored or spoken must keep working. Never change the files in tests/data; add new ones."""

import json
import shutil
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from tests.support.checkpoints import records_in
from tritune.coordinator.checkpoint import log, records
from tritune.coordinator.cli import build_parser
from tritune.proto import agent_pb2

DATA = Path(__file__).parents[1] / "data"
RELEASE = DATA / "format-1"


def contains(new, old):
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def test_a_format_1_checkpoint_opens_whole(user, tritune):
    scan, found = records_in(RELEASE / log.FILE_NAME)
    assert not scan.damaged_bytes and not scan.torn_bytes and None not in found
    assert {type(record) for record in found} == set(records.Record.__args__[:7])
    shutil.copytree(RELEASE, user.folder / "checkpoints")
    tritune("report")
    assert contains(user.summary(), json.loads((RELEASE / "summary.json").read_text()))


def test_a_format_1_checkpoint_resumes(user, tritune):
    """The names of its measurements still follow from the same files and options."""
    shutil.copytree(RELEASE, user.folder / "checkpoints")
    shutil.copytree(RELEASE / "models", user.models)
    plan = tritune("profile", "-f", RELEASE / "config.yaml", "-m", user.models, "--dry-run")
    assert "the checkpoint has 10 of them" in plan
    contents = user.checkpoint()
    sweep = contents.latest_sweeps()["m"]
    for proposal, one in contents.asked(sweep.scope):
        variant = records.variant_id("m", proposal.point.variant)
        assert proposal.role == "reference" or one.key == records.measurement_key(
            sweep.context, variant, one.demands, one.hardware, one.repeat
        )


def wire_facts(file):
    def fields(message, path):
        for field in message.field:
            yield (
                path,
                message.name,
                field.name,
                field.number,
                field.type,
                field.type_name,
                field.label,
                field.HasField("oneof_index"),
            )
        for nested in message.nested_type:
            yield from fields(nested, f"{path}.{message.name}")

    calls = {
        (
            file.package,
            service.name,
            call.name,
            call.input_type,
            call.output_type,
            call.client_streaming,
            call.server_streaming,
        )
        for service in file.service
        for call in service.method
    }
    return calls | {fact for message in file.message_type for fact in fields(message, file.package)}


def test_the_wire_contract_only_grows():
    released = descriptor_pb2.FileDescriptorProto.FromString((DATA / "agent-v1.descriptor").read_bytes())
    current = descriptor_pb2.FileDescriptorProto.FromString(agent_pb2.DESCRIPTOR.serialized_pb)
    assert len(wire_facts(released)) > 100 and wire_facts(released) <= wire_facts(current)


def test_released_flags_stay():
    flags = {
        f"{name} {flag}"
        for name, parser in build_parser()[1].items()
        for action in parser._actions
        for flag in action.option_strings
    }
    released = json.loads((DATA / "flags-0.1.json").read_text())
    assert {f"{name} {flag}" for name, text in released.items() for flag in text.split()} <= flags
