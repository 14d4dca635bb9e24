"""The embedding routes, on all-MiniLM-L6-v2's real weights and on a tiny random decoder."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import ollama
import openai
import pytest
from conftest import download
from embedding import RECORDED, TEXTS, embed, serve_embeddings, write_decoder, write_modules
from mock_hub import REPO, Hub, is_large
from safetensors.numpy import load_file
from serving import BIT_EXACT, serve, wait_until
from test_preflight import files_of
from tokenizers import Tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SHORT, LONG = TEXTS[:4], TEXTS[4]


@pytest.fixture(scope="module")
def minilm():
    from huggingface_hub import hf_hub_download

    folder = download(MINILM)
    hf_hub_download(MINILM, "1_Pooling/config.json")
    return folder


@pytest.fixture(scope="module")
def server(build, minilm):
    with serve_embeddings(build, MINILM, *BIT_EXACT, "--parallel", 1, "--queue", 1) as running:
        yield running


@pytest.fixture(scope="module")
def decoder(tiny, tmp_path_factory):
    return write_decoder(tiny, tmp_path_factory.mktemp("embedding") / "decoder")


def test_vectors_equal_the_recorded_ones(server):
    reply = server.post("/v1/embeddings", {"input": TEXTS, "truncate": True})
    vectors = np.array([item["embedding"] for item in reply["data"]])
    assert vectors[:, :4] == pytest.approx(np.array(RECORDED), abs=3e-4)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-6)
    assert reply["truncated"] == [4] and reply["model"] == MINILM


def test_openai_package(server, minilm):
    ids = [Tokenizer.from_file(str(minilm / "tokenizer.json")).encode(text) for text in SHORT]
    ids = [encoding.ids[: sum(encoding.attention_mask)] for encoding in ids]
    want = embed(server, SHORT).astype(np.float32)
    for base_url in server.url + "/v1", server.url:
        with openai.OpenAI(base_url=base_url, api_key="none") as client:
            for inputs, settings in (SHORT, {}), (ids, {}), (SHORT, {"encoding_format": "float"}):
                reply = client.embeddings.create(model="any", input=inputs, **settings)
                assert (np.float32([item.embedding for item in reply.data]) == want).all()
                assert reply.usage.prompt_tokens == sum(map(len, ids))
            [short] = client.embeddings.create(model="any", input=ids[0], dimensions=200).data
            assert short.embedding == pytest.approx(want[0, :200] / np.linalg.norm(want[0, :200]), abs=1e-6)
            with pytest.raises(openai.BadRequestError, match=r"`input\[1\]` is too large: it has \d+ tokens"):
                client.embeddings.create(model="any", input=["a", LONG])


def test_the_ids_of_another_tokenizer_are_refused(server):
    """LangChain sends OpenAI's, which would be embedded as other words."""
    for ids in [[9906, 1917]], [[9906, 99999]]:
        error = server.post("/v1/embeddings", {"model": MINILM, "input": ids}, 400)["error"]
        assert "check_embedding_ctx_length" in error["message"]


def test_ollama_package(server):
    client, want = ollama.Client(server.url), embed(server, TEXTS[:5], truncate=True)
    reply = client.embed("any", TEXTS[:5])
    assert (np.array(reply.embeddings) == want).all() and reply.prompt_eval_count > 256
    assert server.post("/api/embed", {"input": LONG})["truncated"] == [0]
    assert len(client.embed("any", "a", dimensions=8).embeddings[0]) == 8
    assert {len(client.embed("any", "a", dimensions=n).embeddings[0]) for n in (0, 9999)} == {384}
    assert client.show("any").capabilities == ["embedding"] and len(client.ps().models) == 1
    assert client.embed("any", "").embeddings == []
    assert (np.array(client.embeddings("any", TEXTS[0]).embedding) == want[0]).all()
    with pytest.raises(ollama.ResponseError, match="too large"):
        client.embed("any", LONG, truncate=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "`input` is"),
        ({"input": []}, "`input` is empty"),
        ({"input": 3}, "must be a string or a list"),
        ({"input": ["a", None]}, "`input[1]` must be"),
        ({"input": [1, 30522]}, "`input[1]` is not a token"),
        ({"input": [[-1]]}, "`input[0][0]` is not a token"),
        ({"input": ["a"] * 16385}, "more than 16384 inputs"),
        ({"input": "a", "dimensions": 385}, "`dimensions`"),
        ({"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        ({"input": "a", "embd_normalize": 1}, "`embd_normalize`"),
    ],
)
def test_bad_requests(server, body, message):
    assert message in server.post("/v1/embeddings", body, 400)["error"]["message"]


def test_a_server_with_only_an_embedding_model(server):
    assert "--model" in server.chat("Hello.", 400)["error"]["message"]
    assert "--reranker" in server.post("/v1/rerank", {"query": "a", "documents": ["b"]}, 400)["error"]["message"]
    assert [model["id"] for model in server.get("/v1/models")["data"]] == [MINILM]
    assert [model["name"] for model in server.get("/api/tags")["models"]] == [f"{MINILM}:latest"]


def test_ollama_lists_the_embedding_model(build, tiny, decoder):
    with serve(build, tiny / "llama", "--embedding-model", decoder) as server:
        assert [model["name"] for model in server.get("/api/tags")["models"]] == ["llama:latest", "decoder:latest"]
        assert "use /api/embed" in server.post("/api/generate", {"model": "decoder", "keep_alive": 0}, 400)["error"]
        assert [model["name"] for model in server.get("/api/ps")["models"]] == ["llama:latest", "decoder:latest"]
        shown = server.post("/api/show", {"model": "decoder:latest"})
        n_dims = len(server.post("/api/embed", {"input": "a"})["embeddings"][0])
        assert (shown["capabilities"], shown["model_info"]["embedding.embedding_length"]) == (["embedding"], n_dims)


def test_a_full_queue_refuses_and_a_hang_up_frees_it(server):
    def status():
        return server.request("/v1/embeddings", {"input": "a"}).status

    long_job = {"input": [TEXTS[0] * 12] * 600}  # two of these fit in --request-ram
    with server.open("/v1/embeddings", long_job):
        wait_until(lambda: server.metric("llamacpp:requests_processing") == 1, 20)
        assert status() == 200  # it overtakes
        with server.open("/v1/embeddings", long_job):
            wait_until(lambda: server.metric("llamacpp:requests_processing") == 2, 20)
            assert status() == 429
    wait_until(lambda: server.log.count("the work was cancelled") == 2, 20)
    assert status() == 200


def write_gguf(folder, path):
    """A BERT in the form that llama.cpp's converter gives it."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [t[2:] if t.startswith("##") else t if t[0] + t[-1] == "[]" else "▁" + t for t in sorted(vocab, key=vocab.get)]
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, value in tensors.items():
        if "pooler" not in name and "position_ids" not in name:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_an_encoder_given_as_the_chat_model_is_told_its_option(riffle, minilm, tmp_path):
    write_gguf(minilm, path := tmp_path / "mini.gguf")
    for model in minilm, path:
        assert "--embedding-model" in riffle("ask", "--model", model, "Hello?", fails=True).stderr


def test_a_gguf_with_llama_servers_flags(build, server, minilm, tmp_path):
    write_gguf(minilm, path := tmp_path / "mini.gguf")
    want = embed(server, SHORT)
    with serve(build, path, "--embeddings", "--pooling", "none", "-c", 64, "--auto-truncate", *BIT_EXACT) as other:
        reply = other.post("/embedding", {"content": [*SHORT, LONG]})
        means = np.array([np.mean(item["embedding"], axis=0) for item in reply[:4]])
        assert means / np.linalg.norm(means, axis=1, keepdims=True) == pytest.approx(want, abs=1e-6)
        assert [item.get("truncated") for item in reply] == [None] * 4 + [True] and len(reply[4]["embedding"]) == 64
        assert "--pooling none" in other.post("/v1/embeddings", {"input": "a"}, 400)["error"]["message"]
    assert server.post("/embeddings", {"input": SHORT[0]}) == [{"index": 0, "embedding": [want[0].tolist()]}]


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_vector_does_not_depend_on_its_batch_or_on_other_requests(build, tiny, decoder, pooling):
    rng = random.Random(1)
    inputs = [rng.choices(range(300), k=rng.choice([1, 2, 63, 65, 600, 700])) for _ in range(24)]
    with serve(build, tiny / "llama", "--embedding-model", decoder, "--pooling", pooling, *BIT_EXACT) as both:
        alone, said = np.array([embed(both, ids)[0] for ids in inputs]), both.chat("Hi.", max_tokens=40)["choices"]
        orders = [rng.sample(range(len(inputs)), n) for n in (24, 24, 9, 3, 1)]
        with ThreadPoolExecutor(6) as pool:
            chat = pool.submit(both.chat, "Hi.", max_tokens=40)
            batches = list(pool.map(lambda order: embed(both, [inputs[i] for i in order]), orders))
        assert all((batch == alone[order]).all() for batch, order in zip(batches, orders, strict=True))
        assert chat.result()["choices"] == said
        assert [model["id"] for model in both.get("/v1/models")["data"]] == ["llama", "decoder"]
        assert both.get("/v1/models/decoder")["max_model_len"] == 700


def test_a_decoder_keeps_its_end_token_when_truncated(build, decoder):
    ids = Tokenizer.from_file(str(decoder / "tokenizer.json")).encode(TEXTS[0]).ids
    with serve_embeddings(build, decoder, *BIT_EXACT) as running:
        assert (embed(running, TEXTS[0]) == embed(running, ids)).all()
        assert (embed(running, TEXTS[0], truncate_prompt_tokens=5) == embed(running, ids[:4] + ids[-1:])).all()


def test_a_download_brings_the_modules(build, decoder, tmp_path):
    folder = shutil.copytree(decoder, tmp_path / "model")
    write_modules(folder, "max_tokens", ("Transformer", "Pooling"))
    with serve_embeddings(build, folder) as local:
        want = embed(local, SHORT)
    assert np.linalg.norm(want, axis=1).min() > 2
    (temporary := tmp_path / "tmp").mkdir()
    with Hub(files_of(folder)) as hub:
        env = hub.environment(tmp_path) | {"TMPDIR": str(temporary)}
        with serve_embeddings(build, REPO, env=env) as downloaded:
            assert (embed(downloaded, SHORT) == want).all() and "unchecked" not in downloaded.log
        next(Path(env["HF_HOME"]).rglob("modules.json")).unlink()  # as if transformers had filled the cache
        with serve_embeddings(build, REPO, env=env) as completed:
            assert (embed(completed, SHORT) == want).all()
    assert not os.listdir(temporary)


@pytest.mark.parametrize(
    ("config", "modules", "named"),
    [
        ({"model_type": "mpnet"}, {}, "mpnet"),
        ({"model_type": "nomic_bert"}, {}, "nomic_bert"),
        ({"model_type": "bert", "hidden_act": "relu"}, {}, "relu"),
        ({"is_causal": False}, {}, "bidirectional"),
        ({}, {"modules": ("Transformer", "Pooling", "Dense")}, "sentence_transformers.models.Dense"),
        ({}, {"pooling": "weightedmean_tokens"}, "pooling_mode_weightedmean_tokens"),
    ],
)
def test_the_unsupported_is_refused_by_name_before_a_download(riffle, decoder, tmp_path, config, modules, named):
    folder = Path(shutil.copytree(decoder, tmp_path / "model"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    write_modules(folder, **{"pooling": "lasttoken"} | modules)
    with Hub(files_of(folder)) as hub:
        log = riffle("serve", "--port", 0, "--embedding-model", REPO, env=hub.environment(tmp_path), fails=True).stderr
        assert named in log and "were not downloaded" in log and not any(map(is_large, hub.fetched()))
