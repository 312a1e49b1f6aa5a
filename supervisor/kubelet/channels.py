"""This module opens gRPC connections to the kubelet's sockets."""

from urllib.parse import quote

import grpc

# Requests and PodResources answers can name every ID.
RECEIVE_LIMIT = ("grpc.max_receive_message_length", 64 << 20)


def dial(path: str) -> grpc.aio.Channel:
    options = [
        RECEIVE_LIMIT,
        # Without this, a new channel would inherit an old one's back-off.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.default_authority", "localhost"),
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.aio.insecure_channel(f"unix:{quote(path)}", options)
