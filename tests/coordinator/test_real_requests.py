"""Requests are sent as they are written, in whatever form they come, with the reuse that they have and no more."""

import gzip
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import traffic
from tests.support.chat_engine import words_of
from tests.support.plans import plan_of
from tests.support.quality_gate import TOOLS, write
from tritune.agent.load import sessions
from tritune.agent.load.prompt_source import PromptSource
from tritune.agent.servers.openai_request import Api
from tritune.common.errors import InputError
from tritune.common.prompts import NO_ROW
from tritune.common.trial import Prompts
from tritune.coordinator.plan.prompts.sets import read_prompts

API = Api("", "", model="served", takes_ids=True)
ASKED, SAID = "Where is my parcel", "It is on its way to you"


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def words(name, count):
    return " ".join(f"{name}{number}" for number in range(count))


def source_of(path, content, **how):
    if isinstance(content, str):
        path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    else:
        write(path, content)
    return PromptSource(Prompts(output_length=32), read_prompts(path, **how).file)


def bodies(source, api=API):
    sent = (api.body(source.request(number, None)) for number in range(len(source.file.rows)))
    return [{name: one for name, one in body.items() if not name.startswith(("stream", "ignore"))} for body in sent]


CHAT = {"messages": [says("user", ASKED), says("assistant", SAID)]}
SHAREGPT = {"id": "a", "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]}
BATCH = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
FORMS = {
    "chat.jsonl": json.dumps(CHAT),
    "chat.jsonl.gz": json.dumps(CHAT),
    "pretty.json": json.dumps(CHAT, indent=2),
    "bare.json": json.dumps(CHAT["messages"]),
    "wrapped.json": json.dumps({"data": [CHAT]}),
    "parts.jsonl": json.dumps({"prompt": ASKED, "messages": CHAT["messages"], "topic": "post", "tools": None}),
    "batch.jsonl": json.dumps(BATCH | {"body": {"messages": CHAT["messages"][:1], "max_completion_tokens": 7}}),
    "sharegpt.json": json.dumps([SHAREGPT, {"id": "b", "conversations": []}], indent=1),
    "cut.json": json.dumps([{"conversations": [{"from": "gpt", "value": "Go on"}, *SHAREGPT["conversations"]]}]),
    "alpaca.json": json.dumps([{"instruction": ASKED, "input": "", "output": SAID, "text": f"### {ASKED} {SAID}"}]),
    "pairs.jsonl": json.dumps({"prompt": ASKED, "completion": SAID}),
    "table.csv": f'prompt,output_tokens_count,topic\n"{ASKED}",7,post\n',
    "excel.csv": f"\ufeffsep=;\r\nQuestion;Answer\r\n{ASKED};{SAID}\r\n;\r\n",
    "table.tsv.gz": f"id\tprompt\tmax_tokens\n1\t{ASKED}\t7\n",
    "table.txt": f"prompt\tmax_tokens\n{ASKED}\t7\n",
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_request(tmp_path, name):
    wanted = {"model": "served", "messages": [says("user", ASKED)], "max_tokens": 7}
    assert bodies(source_of(tmp_path / name, FORMS[name])) == [wanted]


def test_roles_tools_images_formats_and_models_are_sent_as_written(tmp_path):
    call = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [says("system", "Be brief."), says("user", [image, {"type": "text", "text": ASKED}])]
    messages += [says("assistant", None, tool_calls=[call]), says("tool", "late", tool_call_id="c1")]
    row = {"model": "sql-adapter", "messages": messages, "tools": TOOLS, "temperature": 0.2, "max_tokens": 9}
    formatted = row | {"response_format": {"type": "json_object"}}
    source = source_of(tmp_path / "p.jsonl", [row | {"id": 5}, formatted, BATCH | {"body": row | {"own": 1}}])
    assert bodies(source) == [row, formatted, row | {"own": 1}]
    # An engine fails a request whose grammar has ended and which must go on.
    assert ["ignore_eos" in API.body(source.request(number, 1)) for number in (0, 1)] == [True, False]


def test_alpacas_input_is_text_even_if_it_looks_like_json(tmp_path):
    row = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Sort", "input": "[3, 1]", "output": "1"}
    (body,) = bodies(source_of(tmp_path / "p.jsonl", [row]))
    assert [one["content"] for one in body["messages"]] == ["Be brief.", "Hi", "Hello", "Sort\n\n[3, 1]"]
    assert body["max_tokens"] == 1


@pytest.mark.parametrize("form", ['{{"input_ids": {}}}', '{{"prompt": {}}}', "{}", None])
def test_token_ids_go_to_completions_or_else_become_as_many_words(tmp_path, form):
    ids = list(range(50, 90))
    source = source_of(tmp_path / "p.txt", form.format(ids) if form else " ".join(map(str, ids)))
    request = source.request(0, None)
    assert list(API.body(request)["prompt"]) == ids and API.url(request) == "/completions"
    assert len(words_of(Api("", "").body(request))) == 40


def test_a_conversation_is_sent_turn_by_turn_with_its_history(tmp_path):
    chat = [says("system", "Hi"), says("user", "a"), says("assistant", "b c"), says("user", "d"), says("user", "e")]
    chat += [says("assistant", "f g h"), says("user", "i")]
    source = source_of(tmp_path / "c.jsonl", [{"messages": chat, "tools": TOOLS}], are_conversations=True)
    turns = [(body["messages"], body["max_tokens"], body["tools"]) for body in bodies(source)]
    assert turns == [(chat[:2], 2, TOOLS), (chat[:5], 3, TOOLS), (chat, 32, TOOLS)]


def test_a_conversation_without_answers_goes_on_from_the_servers_own(tmp_path):
    source = source_of(tmp_path / "c.jsonl", [{"turns": ["a", "b"]}], are_conversations=True)
    assert source.request(1, None, {0: SAID}).messages == [
        says("user", "a"),
        says("assistant", SAID),
        says("user", "b"),
    ]
    with pytest.raises(InputError, match="conversations_file"):
        read_prompts(tmp_path / "c.jsonl")


def hits(cache, request):
    """Returns the words that a cache which forgets nothing has of a request, and all of them."""
    sent, node, known = words_of(API.body(request)), cache, 0
    for word in sent:
        known += word in node
        node = node.setdefault(word, {})
    return known, len(sent)


def hit_rate(source, visits, cache):
    found = [hits(cache, source.request(*visit)) for visit in visits]
    return sum(known for known, _ in found) / sum(size for _, size in found)


def one_round(source, marker):
    """Yields every request once, session by session."""
    rows = source.file.rows
    for top in sorted(set(range(len(rows))) - {row.next_row for row in rows}):
        number = top
        while number != NO_ROW:
            yield number, marker + top
            number = rows[number].next_row


def chats(count, turns, systems=1):
    def chat(n):
        said = [says(role, words(f"{role[0]}{n}x{t}x", 60)) for t in range(turns) for role in ("user", "assistant")]
        return [says("system", words(f"s{n % systems}x", 300)), *said]

    return list(map(chat, range(count)))


SHARING = {
    "nothing": [{"prompt": words(f"p{n}x", 200)} for n in range(6)],
    "one row": [{"messages": chats(1, 1)[0]}],
    "many tenants": [{"messages": chat} for chat in chats(24, 1, systems=6)],
    "two large tenants": [{"messages": chat} for chat in chats(60, 1, systems=2)],
    "documents in pairs": [{"prompt": f"{words(f'd{n % 9}x', 400)} {words(f'q{n}x', 40)}"} for n in range(18)],
    "one long agent": [{"messages": chats(1, 30)[0][: 2 * turn]} for turn in range(1, 30)],
    "interleaved turns": [{"messages": chat[: 2 * turn]} for turn in (1, 2, 3) for chat in chats(25, 3)],
    "repeats": [{"prompt": words(f"p{n % 3}x", 200)} for n in range(9)],
    "token ids": [{"input_ids": [*range(n % 4, 4000, 10), *range(5000 + 99 * n, 5080 + 99 * n)]} for n in range(12)],
}


@pytest.mark.parametrize("name", [*SHARING, "conversations"])
def test_every_round_gets_the_reuse_of_the_file_sent_once(tmp_path, name):
    rows = SHARING.get(name) or [{"messages": chat} for chat in chats(12, 4)]
    source, cache = source_of(tmp_path / "p.jsonl", rows, are_conversations=name not in SHARING), {}
    direct = hit_rate(source, [(number, None) for number in range(len(source.file.rows))], {})
    for marker in (1000, 2000, 3000):
        assert hit_rate(source, one_round(source, marker), cache) == pytest.approx(direct, abs=0.05)
    ideal = sum(row.shared_tokens for row in source.file.rows) / sum(row.tokens for row in source.file.rows)
    assert ideal == pytest.approx(direct, abs=0.05)


def test_what_all_rows_share_stays_shared_and_only_a_short_marker_is_added(tmp_path):
    source, cache = source_of(tmp_path / "p.jsonl", [{"messages": chat} for chat in chats(4, 1)]), {}
    hits(cache, source.request(0, 0))
    assert {hits(cache, source.request(number % 4, number + 1)) for number in range(20)} == {(300, 363)}
    system, question = source.request(2, 77).messages
    assert system == chats(4, 1)[2][0] and re.fullmatch(rf"(\w+ ){{3}}{words('u2x0x', 60)}", question["content"])


TEXTS = st.lists(st.sampled_from([words("a", 30), words("b", 9), "é" * 90, "\n", "c"]), max_size=4).map(" ".join)
CONTENTS = TEXTS | st.lists(TEXTS.map(lambda text: {"type": "text", "text": text}), max_size=2)
MESSAGES = st.builds(says, st.sampled_from(["system", "user", "assistant", "tool"]), CONTENTS)


@settings(max_examples=60)
@given(st.lists(st.lists(MESSAGES, max_size=4), min_size=1, max_size=5), st.booleans())
def test_any_chats_are_each_sent_once_a_round_with_a_marker(tmp_path_factory, rows, are_conversations):
    path = tmp_path_factory.mktemp("any") / "p.jsonl"
    try:
        source = source_of(path, [{"messages": row} for row in rows], are_conversations=are_conversations)
    except InputError:
        return
    visits = list(one_round(source, 0))
    assert sorted(number for number, _ in visits) == list(range(len(source.file.rows)))
    for number, marker in visits:
        assert source.request(number, marker).text != source.request(number, marker + 1).text


def source_of_log(user, rows):
    log = write(user.folder / "log", [{"timestamp": traffic.START + n / 7} | row for n, row in enumerate(rows)])
    plan = plan_of(user.models, {"engine": "command", "command": ["server", "{port}"]}, traffic=str(log))
    return PromptSource(Prompts(output_length=32), plan.subject.inputs["m"].prompt_set.file)


def turn_of(session, turn):
    return {"input_length": 512 * (2 + turn) - 100, "output_length": 9}, [
        0,
        *range(10 * session + 1, 10 * session + turn + 2),
    ]


LOGS = {
    "hash_ids": ([turn_of(s, t)[0] | {"hash_ids": turn_of(s, t)[1]} for t in range(4) for s in range(5)], 0.697),
    "a session id": ([turn_of(s, t)[0] | {"session_id": f"s{s}"} for t in range(4) for s in range(5)], 0.637),
    "whole messages": (
        [{"messages": one[: 2 * t], "max_tokens": 9} for t in (1, 2, 3, 4) for one in chats(5, 4)],
        0.80,
    ),
}


@pytest.mark.parametrize(("rows", "ideal"), LOGS.values(), ids=LOGS)
def test_a_stretch_of_a_log_finds_in_the_cache_what_came_before_it(user, rows, ideal):
    source, stretch = source_of_log(user, rows), list(range(15, 20))
    assert hit_rate(source, sessions.of_a_replay(range(20), 0), {}) == pytest.approx(ideal, abs=0.03)
    hit_rate(source, [(number, 0) for number in range(15)], whole := {})
    direct = hit_rate(source, [(number, 0) for number in stretch], whole)
    visits = sessions.of_a_replay(stretch * 3, 50)
    hit_rate(source, sessions.missing_sources(source.file, visits), cache := {})
    assert hit_rate(source, visits, cache) == pytest.approx(direct, abs=0.01) and direct > 0.75


def test_mooncakes_trace_has_the_reuse_that_its_ids_say(user, shared):
    path = shared / "data/mooncake/conversation_trace.jsonl.gz"
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()[:1500]
    rows, seen, known = source_of(user.folder / "p.jsonl", "\n".join(lines)).file.rows, set(), 0
    for row in map(json.loads, lines):
        known += min(row["input_length"], 512 * sum(one in seen for one in row["hash_ids"]))
        seen.update(row["hash_ids"])
    assert sum(row.shared_tokens for row in rows) == pytest.approx(known, rel=0.01)


@pytest.mark.parametrize(
    ("endpoint", "row", "sent"),
    [
        ("embeddings", ASKED, {"input": ASKED}),
        ("embeddings", {"input": [ASKED, SAID], "dimensions": 8}, {"input": [ASKED, SAID], "dimensions": 8}),
        ("", BATCH | {"url": "/v1/embeddings", "body": {"input": ASKED}}, {"input": ASKED}),
        ("rerank", {"query": ASKED, "documents": [{"text": SAID}]}, {"query": ASKED, "documents": (SAID,)}),
        ("completions", {"prompt": ASKED, "max_tokens": 3}, {"prompt": ASKED, "max_tokens": 3}),
    ],
)
def test_each_endpoint_gets_its_own_request(tmp_path, endpoint, row, sent):
    found = read_prompts(write(tmp_path / "p.jsonl", [row]), endpoint)
    api = Api("", "", found.endpoint, "served")
    assert bodies(PromptSource(Prompts(), found.file), api) == [{"model": "served", **sent}]


def talk(*sizes):
    return [one for size in sizes for one in (says("user", "Go on"), says("assistant", words("a", size)))]


LENGTHS = {
    "the last request's usage": ({"messages": talk(3, 4, 5), "usage": {"completion_tokens": 6}}, [3, 4, 6]),
    "a length on each turn": ({"turns": [{"text": "a", "output_length": 9}, {"text": "b"}]}, [9, 32]),
    "usage on each answer": (
        {"conversation": [one | {"usage": {"completion_tokens": n * (n % 2)}} for n, one in enumerate(talk(8, 8))]},
        [1, 3],
    ),
    "an answer in two messages": ({"messages": [*talk(2), says("assistant", words("b", 7))]}, [9]),
    "an empty answer": ({"messages": talk(0), "max_tokens": 20}, [20]),
    "answers for a judge": ({"turns": ["a", "b"], "reference": [words("r", 40), ""]}, [32, 32]),
    "an answer's ids": ({"prompt": "a", "output_token_ids": [4, 5, 6]}, [3]),
    "one word to train on": ({"prompt": "a", "completion": " positive"}, [1]),
}


@pytest.mark.parametrize(("row", "lengths"), LENGTHS.values(), ids=LENGTHS)
def test_each_turn_gets_the_length_of_its_own_answer(tmp_path, row, lengths):
    source = source_of(tmp_path / "c.jsonl", [row], are_conversations=True)
    assert [body["max_tokens"] for body in bodies(source)] == lengths


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (BATCH | {"url": "/v1/responses", "body": {"input": ASKED, "instructions": SAID}}, "/v1/responses"),
        ({"question": "为什么", "background": "天空是蓝色的" * 20}, "'background'"),
        ({"question": ASKED, "passage_1": SAID}, "'passage_1'"),
    ],
)
def test_a_part_of_a_prompt_that_would_be_lost_is_refused(tmp_path, row, named):
    with pytest.raises(InputError, match=named):
        source_of(tmp_path / "p.jsonl", [row])


def test_a_log_gets_no_reuse_from_an_id_that_is_no_session_and_keeps_that_of_its_hashes(user):
    rows = [{"input_length": 100 + n * 37 % 7 * 90 + n % 2 * 900, "output_length": 9} for n in range(40)]
    unknown = source_of_log(user, [row | {"session_id": "unknown"} for row in rows])
    assert not any(row.shared_tokens for row in unknown.file.rows)
    rows, ideal = LOGS["hash_ids"]
    shortened = source_of_log(user, [row | {"text_input": f"Stump {n}"} for n, row in enumerate(rows)])
    assert hit_rate(shortened, sessions.of_a_replay(range(20), 0), {}) == pytest.approx(ideal, abs=0.03)


@pytest.mark.parametrize(
    ("rows", "doubt"),
    [
        ([{"input_length": 1000, "output_length": 9, "cached_tokens": 800}] * 3, "80% of its input was cached"),
        ([{"session_id": "a", "messages": one} for one in (chats(1, 1)[0][:2], talk(1)[:1])], "hold no history"),
    ],
)
def test_reuse_that_a_file_hints_at_and_does_not_show_is_warned_of(tmp_path, rows, doubt):
    (said,) = read_prompts(write(tmp_path / "p.jsonl", rows)).doubts
    assert doubt in said


def test_the_marker_follows_the_last_word_that_all_rows_share(tmp_path):
    rows = [{"messages": [says("system", "Be brief."), says("user", f"My card is {n}. Help!")]} for n in range(12)]
    source = source_of(tmp_path / "p.jsonl", rows)
    assert re.fullmatch(r"My card is (\w+ ){3}11\. Help!", source.request(11, 5).messages[1]["content"])
