"""Embeddings and reranking, against sentence-transformers."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest
import tiny
from serving import CHAT, SPLITS, serving, user
from support import UNEVEN_TENSOR_SPLIT, yoke

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = ["how", "many", "people", "live", "in", "berlin", "the", "city", "has", "million", "museums"]
WORDS += ["rivers", "unaffordable", "Zürich", "東京", ",", "?", "3.5"]
QUERY = "How many people live in Berlin?"
CHANCE = random.Random(1)
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "  Ça va? Naïve 東京タワー\t\u200b\x00 [SEP] 🌞 " + "x" * 120 + "\n",
    "a",
    *(" ".join(CHANCE.choices(WORDS, k=count)) for count in [3, 17, 40, 63, 64, 65, 130, 700, *range(1, 40)]),
]
ROLES = "{% for m in messages %}<user>{{ m.role }}: {{ m.content }}<end>{% endfor %}"


def embeddings(server, texts=TEXTS, **fields):
    return np.array(
        [item["embedding"] for item in server.json(EMBEDDINGS, {"input": texts} | fields)["data"]]
    )


def scores(server, query=QUERY, documents=TEXTS):
    results = server.json(RERANK, {"query": query, "documents": documents})["results"]
    ranked = [result["relevance_score"] for result in results]
    assert ranked == sorted(ranked, reverse=True)
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])])


def assert_close(got, expected, tolerance=1e-3):
    assert got.shape == expected.shape and np.abs(got - expected).max() < tolerance


def from_hub(kind, name):
    import sentence_transformers

    try:
        return getattr(sentence_transformers, kind)(name, device="cpu")
    except OSError as error:
        pytest.skip(f"needs {name} from the model hub: {error}")


@pytest.mark.full
def test_a_published_embedding_model_through_the_official_clients(tmp_path):
    reference = from_hub("SentenceTransformer", EMBEDDER)
    expected = reference.encode(TEXTS)
    with serving(EMBEDDER, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}) as server:
        reply = server.openai(strict=False).embeddings.create(model="any", input=TEXTS)
        assert_close(np.array([item.embedding for item in reply.data]), expected)
        assert reply.usage.prompt_tokens == reference.preprocess(TEXTS)["attention_mask"].sum()
        client = ollama.Client(server.url, trust_env=False)
        assert_close(np.array(client.embed("any", TEXTS).embeddings), expected)
        assert_close(np.array(client.embeddings("any", TEXTS[0]).embedding), expected[0])
        shown = client.show("any")
        assert shown.capabilities == ["embedding"] and shown.modelinfo["bert.embedding_length"] == 384
        assert_close(scores(server), expected @ reference.encode(QUERY))


@pytest.mark.full
@pytest.mark.parametrize("split", ["one", "tensor"])
def test_a_published_reranker(split):
    reference = from_hub("CrossEncoder", RERANKER)
    with serving(RERANKER, *SPLITS[split]) as server:
        for query in QUERY, TEXTS[10]:
            documents = TEXTS[:12]
            assert_close(scores(server, query, documents), reference.predict([(query, d) for d in documents]))
        assert "gives no embeddings" in server.refusal(EMBEDDINGS, {"input": "a"})


def tiny_bert(folder, kind="BertModel", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *WORDS[:10],
        *letters,
        *(f"##{c}" for c in letters),
    ]
    transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 60, "num_attention_heads": 5, "intermediate_size": 101, "num_hidden_layers": 3}
    sizes |= {"vocab_size": len(tokens), "max_position_embeddings": 301, "initializer_range": 0.2}
    model = getattr(transformers, kind)(transformers.BertConfig(**sizes | config))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            torch.nn.init.normal_(parameter, "LayerNorm.weight" in name, 0.2)
    model.save_pretrained(folder)
    return str(folder)


def tiny_decoder(folder, template=None):
    tiny.text_model(folder, "qwen3_yarn")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"chat_template": template, "pad_token": "<end>", "model_max_length": 4096 if template else 150}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tiny.edit_config(folder, max_position_embeddings=4096)
    return str(folder)


def saved_embedder(base, folder, mode, *more, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    transformer = Transformer(base)
    pooling = Pooling(transformer.get_embedding_dimension(), mode)
    SentenceTransformer(modules=[transformer, pooling, *more], **options).save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder))


@pytest.mark.full
@pytest.mark.parametrize(
    ("base", "mode", "flags"),
    [
        (tiny_bert, "cls", SPLITS["pipeline"]),
        (tiny_bert, "mean", UNEVEN_TENSOR_SPLIT),
        (tiny_bert, "max", ["--device", "emulator"]),
        (tiny_bert, "mean_sqrt_len_tokens", []),
        (tiny_decoder, "lasttoken", SPLITS["tensor"]),
        (tiny_decoder, "weightedmean", [*SPLITS["pipeline"], "--prefill-step-size", 64]),
    ],
)
def test_each_pooling_mode(base, mode, flags, tmp_path, native_gpu):
    prompts = {"query": "question: ", "document": "answer: "}
    model, texts = tmp_path / "model", TEXTS[:11]
    reference = saved_embedder(base(tmp_path / "base"), model, mode, prompts=prompts)
    with serving(model, *flags, *["--precise"] * (base is tiny_decoder)) as server:
        assert_close(embeddings(server, texts), reference.encode(texts))
        query = reference.encode_query([QUERY], normalize_embeddings=True)
        assert_close(embeddings(server, QUERY, prompt_name="query", normalize=True), query)
        assert_close(
            scores(server, documents=texts),
            reference.encode_document(texts, normalize_embeddings=True) @ query[0],
        )


@pytest.mark.full
def test_a_decoder_with_a_template_a_default_prompt_and_fewer_dimensions(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Normalize

    model, texts = tmp_path / "model", TEXTS[:10]
    options = {"prompts": {"task": "Find it."}, "default_prompt_name": "task"}
    reference = saved_embedder(
        tiny_decoder(tmp_path / "base", ROLES), model, "lasttoken", Normalize(), **options
    )
    with serving(model) as server:
        assert_close(embeddings(server, texts), reference.encode(texts))
        expected = reference.encode(texts, truncate_dim=8, normalize_embeddings=True)
        assert_close(embeddings(server, texts, dimensions=8), expected, 3e-3)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["encoder", "classifier", "logits"])
def test_each_kind_of_reranker(kind, tmp_path):
    import transformers
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    base, model = tmp_path / "base", tmp_path / "model"
    if kind == "encoder":
        reference = CrossEncoder(tiny_bert(base, "BertForSequenceClassification", num_labels=1))
    elif kind == "classifier":
        classifier = transformers.Qwen3ForSequenceClassification.from_pretrained(
            tiny_decoder(base), num_labels=1
        )
        classifier.save_pretrained(base)
        reference = CrossEncoder(str(base))
    else:
        transformer = Transformer(tiny_decoder(base, ROLES), transformer_task="text-generation")
        reference = CrossEncoder(modules=[transformer, LogitScore(5, 9)])
    reference.save(str(model), create_model_card=False)
    with serving(model, *SPLITS["tensor"], "--precise") as server:
        for query in QUERY, TEXTS[8]:
            expected = reference.predict([(query, text) for text in TEXTS[:10]], batch_size=1)
            assert_close(scores(server, query, TEXTS[:10]), expected, 1e-4)
            assert expected.std() > 1e-3


@pytest.mark.full
def test_a_converted_encoder_keeps_its_pooling(tmp_path):
    reference = saved_embedder(tiny_bert(tmp_path / "base"), tmp_path / "model", "cls")
    yoke("convert", "--model", tmp_path / "model", "--mlx-path", tmp_path / "converted", "--dtype", "float32")
    with serving(tmp_path / "converted") as server:
        assert_close(embeddings(server), reference.encode(TEXTS))


@pytest.fixture(scope="module")
def server(embedder):
    with serving(embedder, *SPLITS["pipeline"]) as running:
        yield running


def test_an_embedding_does_not_depend_on_its_batch_or_on_a_lost_rank(server):
    alone = np.concatenate([embeddings(server, text) for text in TEXTS])
    batches = [CHANCE.choices(range(len(TEXTS)), k=count) for count in [1, 2, 33, 300, 700]]
    with ThreadPoolExecutor(len(batches)) as pool:
        replies = pool.map(lambda batch: embeddings(server, [TEXTS[i] for i in batch]), batches)
        server.await_status(waiting=1)
        os.kill(server.json("/status")["ranks"][1]["pid"], signal.SIGKILL)
        for batch, reply in zip(batches, replies, strict=True):
            assert np.array_equal(reply, alone[batch])


def test_the_forms_of_input_and_output(server):
    ids = server.json("/tokenize", {"prompt": QUERY})["tokens"]
    expected = embeddings(server, QUERY)
    assert np.array_equal(embeddings(server, ids), expected) and np.array_equal(
        embeddings(server, [ids]), expected
    )
    [item] = server.openai(strict=False).embeddings.create(model="any", input=QUERY).data
    assert np.array_equal(np.float32(item.embedding), np.float32(expected[0]))
    body = {"query": QUERY, "documents": ["rivers", {"text": QUERY}], "top_n": 1, "return_documents": True}
    [best] = server.json(RERANK, body)["results"]
    assert best == {"index": 1, "relevance_score": pytest.approx(1), "document": {"text": QUERY}}
    assert server.json("/api/embed", {"input": []})["embeddings"] == []


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (EMBEDDINGS, {}, "input is required"),
        (EMBEDDINGS, {"input": []}, "from 1 to 2048"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "from 1 to 2048"),
        (EMBEDDINGS, {"input": ["a", ""]}, "input 1 is empty"),
        (EMBEDDINGS, {"input": ["a", None]}, "input is required"),
        (EMBEDDINGS, {"input": [[99999]]}, "not a token id"),
        (EMBEDDINGS, {"input": "a" * 9999, "truncate": False}, "input 0 is too long"),
        (EMBEDDINGS, {"input": "a", "dimensions": 9999}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "other"}, "no prompt named 'other'"),
        (RERANK, {"documents": ["a"]}, "query"),
        (RERANK, {"query": "a", "documents": ["a", 1]}, "item 1"),
        (CHAT, {"messages": user("a")}, "an embedding model, which generates no text"),
    ],
)
def test_bad_requests(server, path, body, cause):
    assert cause in server.refusal(path, body)


def test_each_kind_of_model_refuses_the_work_of_the_other(embedder, endless):
    assert "generates no text" in yoke("generate", "--model", embedder, "-p", "a", status=1).stderr
    with serving(endless) as server:
        assert "neither an embedding model nor a reranker" in server.refusal(EMBEDDINGS, {"input": "a"})


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ({"type": "models.Dense", "path": "2_Dense"}, "Dense in '2_Dense'"),
        ({"type": "Pooling", "path": ".."}, "within"),
    ],
)
def test_other_modules_are_refused(tiny_copy, module, cause):
    folder = tiny_copy("llama")
    (folder / "modules.json").write_text(json.dumps([module]))
    assert cause in yoke("server", "--model", folder, "--port", 0, status=1).stderr
