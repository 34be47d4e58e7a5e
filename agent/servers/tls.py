"""perf_analyzer's TLS and header flags, for our own clients, so that all reach the same server in the same way."""

import ssl
from collections.abc import Sequence
from pathlib import Path

import grpc

from tritune.common.trial import Flag, flag_values

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
]


def headers(flags: Sequence[Flag]) -> dict[str, str]:
    pairs = (value.partition(":") for value in flag_values(flags, "http-header"))
    return {name.lower(): value.strip() for name, _, value in pairs}


def grpc_credentials(flags: Sequence[Flag]) -> grpc.ChannelCredentials | None:
    given = {flag.name: flag.value for flag in flags}
    if "ssl-grpc-use-ssl" not in given:
        return None
    names = ("root-certifications", "private-key", "certificate-chain")
    paths = (given.get(f"ssl-grpc-{name}-file") for name in names)
    return grpc.ssl_channel_credentials(*(Path(path).read_bytes() if path else None for path in paths))


def https_context(flags: Sequence[Flag]) -> ssl.SSLContext:
    given = {flag.name: flag.value for flag in flags}
    context = ssl.create_default_context(cafile=given.get("ssl-https-ca-certificates-file"))
    verify_peer = given.get("ssl-https-verify-peer") != "0"
    context.check_hostname = verify_peer and given.get("ssl-https-verify-host") != "0"
    context.verify_mode = ssl.CERT_REQUIRED if verify_peer else ssl.CERT_NONE
    if certificate := given.get("ssl-https-client-certificate-file"):
        context.load_cert_chain(certificate, given.get("ssl-https-private-key-file"))
    return context
