"""A gRPC channel to an agent, with or without a key."""

import grpc

from tritune.common import keys
from tritune.common.about import version
from tritune.common.wire import GRPC_OPTIONS


def open_channel(address: str, key: keys.Key | None) -> grpc.aio.Channel:
    options = (*GRPC_OPTIONS, ("grpc.primary_user_agent", f"tritune/{version()}"))
    if key is None:
        return grpc.aio.insecure_channel(address, options)
    options = (*options, ("grpc.ssl_target_name_override", keys.common_name(keys.AGENT)))
    return grpc.aio.secure_channel(address, key.channel_credentials(), options)
