"""The promise of sb.Model, its text, and its two commands."""

import concurrent.futures
import hashlib
import io
import itertools
import json
import shutil
import struct
from pydoc_data.topics import topics

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

import samebits as sb
from samebits.files.gguf import tokenizer as gguf_tokenizer

RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(2, 259, length).tolist() for length in (140, 1, 14, 33, 2)]
SAMPLED = {"max_tokens": 5, "temperature": 1.5, "top_k": 100, "top_p": 0.95}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n{{ m.role }}: {{ m.content | tojson }}\n{% endfor %}"
    "{% if messages[0].role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def model(tiny):
    return sb.Model.load(tiny("qwen3"))


@pytest.fixture(scope="module")
def together(model):
    return model.generate(PROMPTS, **SAMPLED, seed=3)


def digests(results):
    return [each.digest for each in results]


def test_a_prompt_gives_the_same_alone_as_in_a_batch(model, together):
    alone = [model.generate([p], **SAMPLED, seed=3 + i)[0] for i, p in enumerate(PROMPTS)]
    assert digests(alone) == digests(together)
    assert digests(model.generate(PROMPTS[::-1], **SAMPLED, seed=[7, 6, 5, 4, 3]))[::-1] == digests(
        alone
    )
    assert model.generate(PROMPTS[1:2], **SAMPLED)[0].tokens != together[1].tokens


@pytest.mark.parametrize(
    "options", [{"page_size": 16, "chunk_size": 50}, {"page_size": 48, "max_batch": 2}]
)
def test_no_size_changes_a_bit(tiny, together, options):
    model = sb.Model.load(tiny("qwen3"), **options)
    assert digests(model.generate(PROMPTS, **SAMPLED, seed=3)) == digests(together)


def test_threads_can_share_a_model(model, together):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = pool.map(
            lambda i: model.generate([PROMPTS[i]], **SAMPLED, seed=3 + i)[0], (2, 3, 4)
        )
    assert digests(found) == digests(together[2:])


def test_scoring_gives_the_log_probabilities_of_generating(model, together):
    scores = model.score([p + each.tokens for p, each in zip(PROMPTS, together, strict=True)])
    for prompt, each, scored in zip(PROMPTS, together, scores, strict=True):
        assert scored[len(prompt) - 1 :].tobytes() == each.logprobs.tobytes()
    assert [len(each) for each in model.score([[5], [5, 6]])] == [0, 1]
    assert model.score([]) == model.generate([]) == []


def test_a_sample_is_that_of_the_logits_at_its_position(model, together):
    prompt, made = PROMPTS[2], together[2]
    rows = model.logits(prompt + made.tokens[:-1])[len(prompt) - 1 :]
    positions = range(len(prompt), len(prompt) + 5)
    assert sb.nn.sample(rows, 5, positions, 1.5, 100, 0.95).tolist() == made.tokens
    assert np.array_equal(sb.nn.log_softmax(rows)[range(5), made.tokens], made.logprobs)
    packed = struct.pack("<5i5f", *made.tokens, *made.logprobs)
    assert made.digest == hashlib.sha256(packed).hexdigest()


def test_pieces_give_the_rows_of_the_whole_while_the_cache_grows(tiny):
    model, ids = sb.Model.load(tiny("qwen3"), page_size=16), PROMPTS[0]
    sequence, cuts = model.sequence(), [0, 1, 2, 2, 15, 16, 17, 18, 127, 128, 129, 140]
    rows = [sequence.feed(ids[start:stop]) for start, stop in itertools.pairwise(cuts)]
    assert sequence.length == 140
    assert np.concatenate(rows).tobytes() == model.logits(np.array(ids)).tobytes()


def test_a_sequence_that_stops_leaves_the_others_alone(model, together):
    seen, stop = [], together[0].tokens[1]
    cut = model.generate(
        PROMPTS, **SAMPLED, seed=3, stop=[stop], on_token=lambda *a: seen.append(a)
    )
    assert (cut[0].tokens, cut[0].finish_reason) == (together[0].tokens[:2], "stop")
    assert digests(cut[1:]) == digests(together[1:])
    assert [token for index, token in seen if index == 3] == together[3].tokens
    (nothing,) = model.generate(["a"], max_tokens=0)
    assert (nothing.tokens, nothing.text, nothing.finish_reason) == ([], "", "length")


@pytest.fixture
def chatty(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "chatty")
    settings = {"chat_template": TEMPLATE, "bos_token": "<start>", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_the_end_tokens_and_stop_strings_end_a_text(chatty):
    (free,) = sb.Model.load(chatty).generate(["ab"], 12, stop=[])
    letter = next(c for c in free.text[1:] if c.isascii())
    (cut,) = sb.Model.load(chatty).generate(["ab"], 12, stop=letter)
    assert cut.text == free.text.partition(letter)[0]
    (chatty / "generation_config.json").write_text(json.dumps({"eos_token_id": [free.tokens[0]]}))
    model = sb.Model.load(chatty)
    assert [len(model.generate(["ab"], 3, stop=s)[0].tokens) for s in (None, ["?"], [])] == [
        1,
        1,
        3,
    ]


def test_a_chat_has_the_ids_that_transformers_gives_from_a_folder_and_a_gguf(chatty, tmp_path):
    messages = [{"role": "user", "content": "ab <é> 12"}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(chatty)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    sb.save(sb.quantize_checkpoint(sb.load(chatty), "q8_0"), tmp_path / "m.gguf")
    for model in (sb.Model.load(chatty), sb.Model.load(tmp_path / "m.gguf")):
        assert model.chat_prompt(messages) == model.chat_prompt("ab <é> 12") == expected
        with pytest.raises(sb.ArgumentError, match="refuses these messages: no tools"):
            model.chat_prompt([{"role": "tool", "content": ""}])


def test_a_tokenizer_saved_in_training_neither_cuts_nor_pads(chatty):
    tokenizer = tokenizers.Tokenizer.from_file(str(chatty / "tokenizer.json"))
    expected = tokenizer.encode("a b c").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    (chatty / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8-sig")
    assert sb.Model.load(chatty).tokenizer.encode("a b c").ids == expected


def test_ids_need_no_tokenizer(chatty):
    (chatty / "tokenizer.json").unlink()
    model = sb.Model.load(chatty)
    assert model.generate([[5]], 1)[0].text is None
    with pytest.raises(sb.FileError, match=r"no tokenizer\.json"):
        model.generate(["a"])


def test_a_gguf_tokenizes_as_sentencepiece_does():
    lines, saved = topics["types"].split("\n"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=saved,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        minloglevel=2,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    keys = {"model": "llama", "bos_token_id": 1, "token_type": [2, 3, 3] + [6] * 256 + [1] * 641}
    keys |= {"tokens": theirs.id_to_piece([*range(900)]), "scores": theirs.get_score([*range(900)])}
    ours = gguf_tokenizer.build({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in (*filter(None, lines[:200]), " two  spaces\n\tand 世界"):
        assert ours.encode(text).ids == theirs.encode(text, add_bos=True)
        assert ours.decode(theirs.encode(text)) == text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.logits([1, 259]), "the id 259; expected 0 to 258"),
        (lambda m: m.score([[1], [-1]]), r"sequences\[1\] holds the id -1"),
        (lambda m: m.logits([1.5]), "expected integers"),
        (lambda m: m.logits([[1]]), "one list of ids"),
        (lambda m: m.logits([1] * 257), "257 tokens, and the context is 256"),
        (lambda m: m.generate([[1] * 200]), "with max_tokens has 264 tokens"),
        (lambda m: m.generate("text"), "expected a list"),
        (lambda m: m.generate([1, 2]), "one list of ids"),
        (lambda m: m.generate([""]), "has no token"),
        (lambda m: m.generate(["\udc80"]), "not Unicode"),
        (lambda m: m.generate(["a"], seed=[1, 2]), "2 entries, for 1 prompts"),
        (lambda m: m.generate(["a"], seed=-1), "seed is -1"),
        (lambda m: m.generate(["a"], temperature=-1), "temperature"),
        (lambda m: m.generate(["a"], top_p=2), "top_p"),
        (lambda m: m.generate(["a"], stop=""), "empty string"),
    ],
)
def test_bad_input_is_refused(model, call, cause):
    with pytest.raises(sb.ArgumentError, match=cause):
        call(model)


def test_a_cache_that_is_too_large_is_refused_and_nothing_is_lost(tiny, model):
    small = sb.Model.load(tiny("qwen3"), page_size=16, chunk_size=16, max_cache_bytes=14000)
    (sequence := small.sequence()).feed(PROMPTS[0][:10])
    with pytest.raises(sb.OutOfMemoryError, match="for 48 tokens, and may take 14,000"):
        sequence.feed(PROMPTS[0][10:])
    assert np.array_equal(sequence.feed(PROMPTS[0][10:20]), model.logits(PROMPTS[0][:20])[10:])
    del sequence
    assert len(small.generate([PROMPTS[2]], 10, stop=[])[0].tokens) == 10


def test_generate_streams_the_text_and_ends_with_the_digest(chatty, run):
    model = sb.Model.load(chatty)
    (expected,) = model.generate([model.chat_prompt("ab")], 9, temperature=0.7, seed=5)
    command = (
        "generate",
        chatty,
        "ab",
        "--chat",
        "--max-tokens",
        9,
        "--temperature",
        0.7,
        "--seed",
        5,
    )
    printed = run(*command)
    assert printed.startswith(f"{expected.text}\n\n9 tokens on ")
    assert printed.endswith(f" a second\ndigest {expected.digest}\n")
    found = json.loads(run(*command, "--json"))
    assert (found["tokens"], found["digest"]) == (expected.tokens, expected.digest)
    stop = next(c for c in expected.text[1:] if c.isascii())
    assert run(*command, f"--stop={stop}").startswith(f"{expected.text.partition(stop)[0]}\n\n")


def test_score_reads_a_text_however_it_was_saved(tiny, run, refusal, tmp_path):
    text, file, model = "One line,\nand ànother.\n", tmp_path / "t.txt", sb.Model.load(tiny())
    ids = model.tokenizer.encode(text).ids
    logprobs = np.concatenate(model.score([ids[:16], ids[15:]]))
    packed = struct.pack(f"<{len(logprobs)}i{len(logprobs)}f", *ids[1:], *logprobs)
    for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        file.write_bytes(data)
        found = json.loads(run("score", tiny(), file, "--window", 16, "--json"))
        assert found["digest"] == hashlib.sha256(packed).hexdigest()
        assert found["perplexity"] == pytest.approx(np.exp(-logprobs.mean()))
    for data, cause in ((text.encode("utf-16"), "not UTF-8"), (b"", "scoring needs two")):
        file.write_bytes(data)
        assert cause in refusal("score", tiny(), file)


def test_it_runs_without_torch(tiny, python):
    code = f"""
        import sys
        sys.modules["torch"] = None
        import samebits as sb
        print(sb.Model.load({str(tiny())!r}).generate(["ab"], 2)[0].digest)
    """
    assert python(code).strip() == sb.Model.load(tiny()).generate(["ab"], 2)[0].digest
