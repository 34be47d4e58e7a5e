"""A server with OpenAI's API that has no limit: every stream gets its tokens on time, at next to no cost.

tireless_engine.py PORT FIRST_MS NEXT_MS. It speaks bare sockets, so that our client runs out of CPU long before it.
"""

import asyncio
import json
import resource
import sys

PORT, FIRST_S, NEXT_S = int(sys.argv[1]), float(sys.argv[2]) / 1000, float(sys.argv[3]) / 1000
TOKEN = b'data: {"object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, _, body = self.received.partition(b"\r\n\r\n")
        if head.startswith(b"GET"):
            self.transport.write(b"HTTP/1.0 200 OK\r\n\r\n{}")
            self.transport.close()
        elif body.endswith(b"}"):
            self.transport.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            self.count, self.loop = json.loads(body)["max_tokens"], asyncio.get_running_loop()
            self.began = self.loop.time()
            self.loop.call_at(self.began + FIRST_S, self.send, 1)

    def send(self, number):
        if self.transport.is_closing():
            return
        self.transport.write(TOKEN)
        if number < self.count:
            self.loop.call_at(self.began + FIRST_S + number * NEXT_S, self.send, number + 1)
        else:
            last = {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": self.count}}
            self.transport.write(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode())
            self.transport.close()


async def serve():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    await (await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", PORT, backlog=4096)).serve_forever()


asyncio.run(serve())
