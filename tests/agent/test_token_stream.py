"""Streams and errors in the forms that vLLM, SGLang and llama.cpp give them."""

import json

import pytest

from tests.support.plans import server_of
from tritune.agent.load.prompt_source import PromptSource
from tritune.agent.servers import engine_failures, token_stream
from tritune.common.prompts import PromptFile, PromptRow
from tritune.common.trial import Prompts


def event(content=None, tokens=None, finish=None, has_choice=True):
    choices = [{"delta": {"content": content}, "finish_reason": finish}] * has_choice
    usage = None if tokens is None else {"prompt_tokens": 9, "completion_tokens": tokens}
    return f"data: {json.dumps({'choices': choices, 'usage': usage}, ensure_ascii=False)}\n\n".encode()


def read(*events):
    return token_stream.read(list(enumerate([*events, b"data: [DONE]\n\n"])), 8)


def test_role_finish_and_usage_chunks_are_no_tokens():
    found = read(event(), event("Hi"), event(" you"), event(finish="length"), event(tokens=2, has_choice=False))
    assert (found.moments, found.counts, found.input_tokens, found.is_guessed) == ([1, 2], [1, 1], 9, False)


def test_counts_in_every_chunk_tell_of_joined_tokens_and_of_those_without_text():
    found = read(event("", 0), event("", 1), event("Unbelievable", 4), event("!", 5, "length"))
    assert (found.moments, found.counts) == ([1, 2, 3], [1, 3, 1])


def test_a_count_at_the_end_is_shared_among_joined_chunks():
    found = read(event("ab"), event("cdefghij"), event("kl", finish="length"), event(tokens=6, has_choice=False))
    assert found.counts == [1, 4, 1]


def test_an_event_may_be_split_anywhere():
    whole = event("naïve") + event(tokens=1, finish="stop").replace(b"\n", b"\r\n")
    for place in range(1, len(whole)):
        assert (found := read(whole[:place], whole[place:])).text == "naïve" and found.counts == [1]


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([event("Hi")], "broke off"),
        ([b'{"choices": []}'], "not a stream"),
        ([event("Hi"), b'data: {"error": {"message": "The engine is dead."}}\n\n'], "The engine is dead."),
        ([event("Hi"), b'data: {"object": "error", "message": "Too busy."}\n\ndata: [DONE]\n\n'], "Too busy."),
        ([b"data: [DONE]\n\n"], "no token"),
    ],
)
def test_an_answer_that_is_not_whole_is_an_error(pieces, words):
    assert words in token_stream.read(list(enumerate(pieces)), 8).error


@pytest.mark.parametrize(
    ("line", "kind", "flag"),
    [
        ("E gguf_init_from_file_ptr: invalid magic characters: 'oops', expected 'GGUF'", "unknown_model", ""),
        ("vllm: error: unrecognized arguments: --turbo 1", "unknown_flag", "--turbo"),
        ("error: invalid argument: --turbo", "unknown_flag", "--turbo"),
        ("error: argument --kv-cache-dtype: invalid choice: 'fp4'", "load_refused", "--kv-cache-dtype"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory", ""),
        (
            "ValueError: 16 GiB KV cache is needed, which is larger than the available KV cache memory",
            "out_of_memory",
            "",
        ),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "out_of_memory", ""),
        ("ValueError: max_num_batched_tokens (1024) is smaller than max_model_len (8192).", "context_too_small", ""),
        ("Segmentation fault", "load_refused", ""),
    ],
)
def test_failures_at_start_are_told_apart(line, kind, flag):
    log = ["usage: server [--swap-space if out of memory]", "INFO Loading", line]
    failure = engine_failures.ended_at_start(server_of("command"), 1, [log[0], *log[1:2] * 3, line]).failure
    assert (failure.kind, failure.flag) == (kind, flag) and line in failure.log


@pytest.mark.parametrize("rows", [(), (PromptRow(({"role": "user", "content": "Tell me a story."},)),)])
def test_prompts_share_only_the_prefix_that_was_asked_for(rows):
    prompts = Prompts(input_length=40, output_length=8, shared_prefix=10)
    sent = [PromptSource(prompts, PromptFile(rows)).request(0, marker).text.split() for marker in range(20)]
    assert len({tuple(words[:10]) for words in sent}) == 1 and len({tuple(words[10:14]) for words in sent}) == 20
