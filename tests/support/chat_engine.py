"""A server with OpenAI's API for whole chats, with a prefix cache, log-probabilities and faults. A token is a word.

Its model draws each token's candidates from all that came before, so an answer that parts once goes on otherwise. The
flags are its own, but for those of vLLM that a search of real prompts sets. It notes each request in its journal.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import sys
import time
import zlib

from aiohttp import web

BLOCK = 4  # The prefix cache keeps whole blocks.
LONG_PROMPT, LATE_TOKEN = 400, 30
FAULTS = ("system", "longest", "late", "tools")
DAMAGES = ("stuck", "gibberish", "confident")
_CANDIDATES, _END = 8, "<|end|>"


def flags(words=None):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("--port", type=int)
    add("--journal", default=os.environ.get("CHAT_JOURNAL", ""))
    add("--model", default="chat")
    add("--adapters", default="")
    add("--slots", "--max-num-seqs", type=int, default=8)
    add("--token-ms", type=float, default=1.0)
    add("--kernel", type=int, default=0, help="Each rounds otherwise.")
    add("--noise", type=float, default=0.05, help="Of a kernel's logits.")
    add("--fault", choices=["none", *FAULTS], default="none")
    add("--damage", choices=DAMAGES, default="confident")
    add("--unscored", action="store_true", help="It gives no log-probabilities.")
    add("--ends-after", type=int, default=10**6)
    add("--cache-slots", type=int, default=10**6, help="With more running, the KV cache is full.")
    add("--breaks-at", type=int, default=10**6, help="With so many requests at once, its answers are others.")
    add("--only", help="The one endpoint that it has.")
    add("--speculative-config.method", dest="speculation")
    add("--enable-prefix-caching", dest="caches", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_known_args(words)[0]


def words_of(body):
    if "messages" not in body:
        return list(map(str, body["prompt"])) if isinstance(body["prompt"], list) else body["prompt"].split()
    words = json.dumps(body["tools"]).split() if body.get("tools") else []
    for message in body["messages"]:
        content = message.get("content") or ""
        for part in content if isinstance(content, list) else [{"text": content}]:
            words += part["text"].split() if "text" in part else ["<image>"] * 50
    return words


def answer(given, body, is_broken=False):
    """Returns each token with its candidates' log-probabilities."""
    words, places = words_of(body), []
    state = zlib.crc32(" ".join(words).encode())
    is_hit = {
        "system": any(one["role"] == "system" for one in body.get("messages", ())),
        "longest": len(words) > LONG_PROMPT,
        "tools": bool(body.get("tools")),
    }.get(given.fault)
    for place in range(body["max_tokens"]):
        is_damaged = is_broken or is_hit or (given.fault == "late" and place >= LATE_TOKEN)
        chance, rounding = random.Random(state + bool(is_damaged)), random.Random(f"{state} {given.kernel}")
        tokens, logit, logits = [f" w{one}" for one in chance.sample(range(900), _CANDIDATES)], 0.0, []
        for _ in tokens:
            logits.append(logit + rounding.gauss(0, given.noise) * bool(given.kernel))
            logit -= chance.expovariate(1 / 2)
        whole = math.log(sum(map(math.exp, logits)))
        if is_damaged and given.damage == "stuck":
            tokens[logits.index(max(logits))] = "!"
        elif is_damaged and given.damage == "gibberish":
            logits, whole = [one / 50 for one in logits], 6.0
        if place == given.ends_after:
            tokens[logits.index(max(logits))] = _END
        ranked = sorted(zip(tokens, (one - whole for one in logits), strict=True), key=lambda pair: -pair[1])
        places.append(ranked)
        state = zlib.crc32(ranked[0][0].encode(), state)
        if ranked[0][0] == _END and not body.get("ignore_eos"):
            break
    return places


def chunk_of(given, body, ranked):
    token, logprob = ranked[0]
    text = "" if token == _END else token
    choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
    if body.get("logprobs") and not given.unscored and "messages" in body:
        others = [{"token": one, "logprob": own} for one, own in ranked[: body["top_logprobs"]]]
        choice["logprobs"] = {"content": [{"token": token, "logprob": logprob, "top_logprobs": others}]}
    elif body.get("logprobs") and not given.unscored:
        others = dict(ranked[: body["logprobs"]])
        choice["logprobs"] = {"tokens": [token], "token_logprobs": [logprob], "top_logprobs": [others]}
    return {"choices": [choice]}


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


class Engine:
    def __init__(self, given):
        self.given, self.slots, self.cache = given, asyncio.Semaphore(given.slots), set()
        self.models = [given.model, *filter(None, given.adapters.split(","))]
        self.running = self.waiting = self.preempted = self.drafted = 0

    def note(self, **facts):
        if self.given.journal:
            with open(self.given.journal, "a") as file:
                file.write(json.dumps(facts) + "\n")

    async def about(self, _):
        return web.json_response({"data": [{"id": one} for one in self.models]})

    async def metrics(self, _):
        values = {
            "num_requests_running": self.running,
            "num_requests_waiting": self.waiting,
            "kv_cache_usage_perc": min(1.0, self.running / self.given.cache_slots),
            "num_preemptions_total": self.preempted,
            "spec_decode_num_draft_tokens_total": self.drafted,
            "spec_decode_num_accepted_tokens_total": 0.6 * self.drafted,
        }
        return web.Response(text="".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()))

    def cached(self, model, words):
        blocks, state = [], hash(model)
        for start in range(0, len(words) - BLOCK + 1, BLOCK):
            blocks.append(state := hash((state, *words[start : start + BLOCK])))
        hits = BLOCK * sum(one in self.cache for one in blocks)
        self.cache.update(blocks if self.given.caches else ())
        return min(hits, len(words) - 1)

    async def generate(self, request):
        body, began = await request.json(), time.monotonic()
        if body["model"] not in self.models:
            return web.json_response({"error": {"message": f"The model {body['model']} does not exist."}}, status=404)
        words, response = words_of(body), web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        is_broken = self.running + 1 >= self.given.breaks_at
        hits, places = self.cached(body["model"], words), answer(self.given, body, is_broken)
        self.note(body=body, prompt=len(words), cached=hits, began=began, said="".join(one[0][0] for one in places))
        self.waiting += 1
        async with self.slots:
            self.waiting, self.running = self.waiting - 1, self.running + 1
            self.preempted += self.running > self.given.cache_slots
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                due = time.monotonic() + (len(words) - hits) * self.given.token_ms / 50_000
                for ranked in places:
                    due += self.token_s()
                    await asyncio.sleep(due - time.monotonic())
                    await response.write(event(chunk_of(self.given, body, ranked)))
                reason = "length" if len(places) == body["max_tokens"] else "stop"
                usage = {"prompt_tokens": len(words), "completion_tokens": len(places)}
                usage["prompt_tokens_details"] = {"cached_tokens": hits}
                await response.write(event({"choices": [{"finish_reason": reason}]}) + event({"usage": usage}))
            self.running -= 1
        return response

    def token_s(self):
        """Speculation halves the time of a lone request, and breaks even at six."""
        self.drafted += bool(self.given.speculation)
        return self.given.token_ms / 1000 * (0.4 + 0.1 * self.running if self.given.speculation else 1)

    def vector(self, text):
        chance, rounding = random.Random(text), random.Random(f"{text} {self.given.kernel}")
        return [chance.gauss(0, 1) + rounding.gauss(0, self.given.noise) * bool(self.given.kernel) for _ in range(32)]

    async def pool(self, request):
        body = await request.json()
        texts = body.get("documents") or ([body["input"]] if isinstance(body["input"], str) else body["input"])
        self.note(body=body)
        async with self.slots:
            await asyncio.sleep(5 * self.given.token_ms / 1000)
        usage = {"prompt_tokens": sum(len(text.split()) for text in (*texts, body.get("query", "")))}
        if "documents" not in body:
            data = [{"index": place, "embedding": self.vector(text)} for place, text in enumerate(texts)]
            return web.json_response({"data": data[::-1], "usage": usage})
        results = [{"index": place, "relevance_score": self.vector(text)[0]} for place, text in enumerate(texts)]
        results.sort(key=lambda one: -one["relevance_score"])
        return web.json_response({"results": results[: body.get("top_n")], "usage": usage})


async def serve(given):
    engine, app = Engine(given), web.Application(client_max_size=1 << 26)
    engine.note(start=sys.argv[1:])
    handlers = {"chat/completions": engine.generate, "completions": engine.generate}
    handlers |= {"embeddings": engine.pool, "rerank": engine.pool}
    app.add_routes(web.post(f"/v1/{path}", one) for path, one in handlers.items() if given.only in (None, path))
    app.add_routes([web.get("/health", engine.about), web.get("/v1/models", engine.about)])
    app.add_routes([web.get("/metrics", engine.metrics)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", given.port, backlog=1024).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    print("0.32.0") if sys.argv[1:] == ["--version"] else asyncio.run(serve(flags()))
