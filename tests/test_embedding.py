"""Sentence encoders: trained, searched with, and held against sentence-transformers."""

import json
import random

import numpy as np
import pytest
import torch
from hub_models import reference, save
from scipy.special import log_softmax
from sentence_transformers import SentenceTransformer, SimilarityFunction
from sentence_transformers.sentence_transformer import losses, modules
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity
from small_steps import assert_close, bare_state, gradients_of, make_feed
from task_files import cases_of, examples_of, read, write

import rtd_jax
from rtd_jax import UserError
from rtd_jax.checkpoints.metrics import read_metrics
from rtd_jax.config.settings import OptimizerConfig
from rtd_jax.data.pieces import lay_out
from rtd_jax.inference.loading import load_model
from rtd_jax.models.network import Network
from rtd_jax.nn.pooling import similarities
from rtd_jax.storage.folder import Folder
from rtd_jax.training.step import TrainStep

TEXTS = ["the chef cooked", "", "  A meal, möchte. " * 9, "the"]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def beir(folder, documents, queries, judgments, split="test"):
    (folder / "qrels").mkdir(parents=True)
    write(
        folder,
        "corpus.jsonl",
        lines({"_id": n, "title": "", "text": x} for n, x in enumerate(documents)),
    )
    write(
        folder, "queries.jsonl", lines({"_id": f"q{n}", "text": x} for n, x in enumerate(queries))
    )
    rows = "".join(f"q{query}\t{document}\t{gain}\n" for query, document, gain in judgments)
    write(folder, f"qrels/{split}.tsv", "query-id\tcorpus-id\tscore\n" + rows)
    return str(folder)


@pytest.fixture
def bert(tmp_path):
    return save(reference("BertModel", num_hidden_layers=1), tmp_path / "bert")


def sentence_encoder(bert, folder, mode="mean", *more):
    parts = [modules.Transformer(str(bert), max_seq_length=20), modules.Pooling(32, mode), *more]
    theirs = SentenceTransformer(modules=parts, device="cpu")
    theirs.save(str(folder), create_model_card=False)
    return theirs


def test_the_command_writes_a_row_for_each_line_and_overwrites_nothing(
    rtd, bert, tmp_path, monkeypatch
):
    monkeypatch.setattr("rtd_jax.inference.groups._TEXTS_AT_ONCE", 3)
    command = ["embed", bert, "--input", write(tmp_path, "a.txt", "\n".join(TEXTS)), "--json"]
    out = tmp_path / "new/vectors.npy"
    assert json.loads(rtd(*command, "--out", out)[1]) == {
        "out": str(out),
        "texts": 4,
        "dimensions": 32,
    }
    np.testing.assert_allclose(np.load(out), rtd_jax.load(bert).embed(TEXTS), atol=1e-6)
    status, _, message = rtd(*command, "--out", out)
    assert status == 2 and "exists already" in message


def test_a_document_is_embedded_with_its_title(rtd, bert, tmp_path):
    record, model = {"_id": "1", "title": "the chef", "text": "a meal"}, rtd_jax.load(bert)
    file = write(tmp_path, "corpus.jsonl", json.dumps(record))
    rtd("embed", bert, "--input", file, "--out", tmp_path / "out.npy")
    for vectors in (np.load(tmp_path / "out.npy"), model.embed([record])):
        np.testing.assert_array_equal(vectors, model.embed(["the chef a meal"]))


def test_training_on_answers_alone_is_validated_on_real_questions(tmp_path):
    file = write(tmp_path, "a.csv", "question,answer\nfilm,the good film\nplot,the bad plot\n")
    data = read("embedding", file, data__text_field="answer")
    assert data.training[0][0].example.texts == ("the good film",)
    assert cases_of(data)[0].example.texts == ("film", "the good film")


def test_a_collections_scores_are_scikit_learns(tmp_path):
    draws = np.random.default_rng(0)
    gains = draws.integers(1, 3, (9, 30)) * (draws.random((9, 30)) < 0.1)
    gains[:, 0] = 1
    judgments = [(*at, gain) for at, gain in np.ndenumerate(gains)]
    folder = beir(tmp_path, [f"rose {n}" for n in range(30)], ["Where"] * 9, judgments)
    data, vectors = read("embedding", folder), draws.normal(size=(39, 5))
    assert not data.trained_on
    assert {case.example.target for case in data.training[0]} == {"document"}  # no test query
    scores = data.task.scorer.score(examples_of(data), [{"vectors": [each]} for each in vectors])

    similarity = vectors[:9] @ (vectors[9:] / np.linalg.norm(vectors[9:], axis=1)[:, None]).T
    found = np.take_along_axis(gains > 0, np.argsort(-similarity), 1)[:, :10]
    assert scores["ndcg_at_10"] == pytest.approx(ndcg_score(gains, similarity, k=10))
    assert scores["recall_at_10"] == pytest.approx((found.sum(1) / (gains > 0).sum(1)).mean())
    assert scores["mrr_at_10"] == pytest.approx((found.any(1) / (1 + found.argmax(1))).mean())


def test_a_query_is_no_hit_for_itself_and_ties_and_empty_judgments_are_trec_evals(tmp_path):
    folder = beir(tmp_path, ["a", "b"], ["c", "d", "e"], [(0, 0, 1), (1, 0, 1), (2, 0, 0)])
    with (tmp_path / "corpus.jsonl").open("a") as corpus:
        corpus.write(lines([{"_id": "q0", "text": "c"}]))
    data = read("embedding", folder)
    queries, documents = [[1, 0, 0], [0, 0, 1], [0, 1, 0]], [[2, 1, 1], [-2, 1, 1], [1, 0, 0]]
    vectors = [{"vectors": [np.float32(each)]} for each in queries + documents]
    scores = data.task.scorer.score(examples_of(data), vectors)
    # The first passes over itself, the second loses a tie to the id 1, and the third finds nothing.
    assert scores["ndcg_at_10"] == pytest.approx((1 + 1 / np.log2(3) + 0) / 3)


def test_no_answer_to_a_query_counts_as_wrong_for_it(bert, tmp_path):
    rows = [("q", "A"), ("q", "B"), ("r", "B"), ("s", "C")]
    source = write(tmp_path, "a.csv", "query,answer\n" + "\n".join(map(",".join, rows)))
    stored = load_model(bert)
    data = read("embedding", source, tokens=stored.tokenizer)
    batches = data.task.head.batches(data.training, 4, 48)
    objective = data.task.head.objective(Network(stored.network.spec), batches)
    # Without the pair (q, B), so that B comes only as the answer to r.
    batch = lay_out([data.training[0][n].pieces for n in (0, 2, 3)], (3, 8))
    vectors = np.random.default_rng(0).normal(size=(3, objective.slots, 5))
    _, sums, *_ = objective.loss(vectors, batch, {"targets": 3})

    logits = 10 * cosine_similarity(vectors[:, 0], vectors[:, 1])
    of_q = [-log_softmax(logits[0, [right, 2]])[0] for right in (0, 1)]
    of_others = -log_softmax(logits, 1).diagonal()[1:]
    assert sums["loss"] == pytest.approx(np.mean(of_q) + of_others.sum(), rel=1e-5)


def test_a_sentence_encoder_is_not_chosen_by_stretches_of_documents(bert, tmp_path):
    sentence_encoder(bert, tmp_path / "in")
    text = write(tmp_path, "a.txt", "the chef cooked\n\nthe meal, the meal\n")
    with pytest.raises(UserError, match="no real questions"):
        rtd_jax.finetune(
            tmp_path / "in", task="embedding", train=text, validation=text, workdir=tmp_path / "run"
        )


@pytest.mark.parametrize("kind", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarities_are_sentence_transformers(kind):
    first, second = np.random.default_rng(0).normal(size=(2, 5, 7)).astype(np.float32)
    expected = SimilarityFunction.to_similarity_fn(kind)(first, second[:3])
    np.testing.assert_allclose(similarities(first, second[:3], kind), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("raw", [False, True])
def test_a_model_trains_and_scores_with_its_own_prompts_modules_and_similarity(raw, bert, tmp_path):
    parts = [
        modules.Transformer(str(bert), max_seq_length=20),
        modules.Pooling(32, "mean", include_prompt=False),
        modules.Dense(32, 8),
    ]
    own = {"prompts": {"query": "Q, ", "passage": "the "}, "similarity_fn_name": "dot"}
    SentenceTransformer(modules=parts, **own).save(str(tmp_path / "in"), create_model_card=False)
    pairs = [(f"{x} chef", f"meal {x} {x}") for x in "abcdef"]
    text = write(tmp_path, "a.txt", "\n\n".join(f"{x} chef meal " * 9 for x in "abcdef"))
    settings = {"train.epochs": 1, "train.keep_best": False, "optimizer.learning_rate": 0.01}
    data = {"train": text if raw else pairs, "validation": pairs, "workdir": tmp_path / "run"}
    result = rtd_jax.finetune(tmp_path / "in", task="embedding", settings=settings, **data)
    rtd_jax.load(tmp_path / "run").export(tmp_path / "out")

    before, after = (SentenceTransformer(str(tmp_path / x), device="cpu") for x in ("in", "out"))
    queries, answers = map(list, zip(*pairs, strict=True))
    for theirs, ours in ((before, result["before_training"]), (after, result)):
        found = theirs.similarity(
            theirs.encode_query(queries), theirs.encode(answers, prompt_name="passage")
        ).numpy()
        assert ours["loss"] == pytest.approx(-log_softmax(found, 1).diagonal().mean(), abs=1e-4)
        assert ours["ndcg_at_10"] == pytest.approx(ndcg_score(np.eye(6), found, k=10))
    assert not torch.equal(before[2].linear.weight, after[2].linear.weight)
    if not raw:  # the one step's loss is that of the model as it came
        [step] = [x for x in read_metrics(Folder(tmp_path / "run")) if x["split"] == "train"]
        assert step["loss"] == pytest.approx(result["before_training"]["loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sentence1,sentence2,score\na b,c d,1\ne f,g h,0.4\n", "line 3: 'score' is '0.4'"),
        ("query,text,grade\n" + "a,b,1\n" * 120 + "c,d,0\n", "'grade' .*could be a judgement"),
        ("left,right\nthe good film,the bad plot\nthe bad film,a good plot\n", "data.pair_field"),
        ("query,positive\na,the same\nb,the same\n", "only one document or answer"),
    ],
    ids=["graded", "sorted by an unknown name", "unnamed", "one answer"],
)
def test_pairs_that_cannot_teach_are_refused(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read("embedding", write(tmp_path, "a.csv", content))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "query,document,relevance\nq,A,1\nq,B,0\nq,C,0\n", ["qABC"]),
        ("a.json", {"query": "q", "answer": [*"ABC"], "labels": [1, 0, 0]}, ["qABC"]),
        ("a.csv", 'query,positive\nq,"[""A"", ""B""]"\n', ["qA", "qB"]),
        ("a.json", {"query": "q", "pos": "A", "neg": [*"BCDEFG"]}, ["qABCDE", "qAFG"]),
    ],
)
def test_every_answer_is_learned_as_right_or_as_wrong(name, content, expected, tmp_path):
    data = read("embedding", write(tmp_path, name, content))
    assert [case.example.texts for case in data.training[0]] == list(map(tuple, expected))


def test_accents_give_the_same_vector_however_they_are_typed(rtd, bert, tmp_path):
    texts, model = ["möchte", "mo\u0308chte"], rtd_jax.load(bert)
    file = write(tmp_path, "a.txt", "\n".join(texts))
    rtd("embed", bert, "--input", file, "--out", tmp_path / "out.npy")
    for vectors in (np.load(tmp_path / "out.npy"), model.embed(texts)):
        np.testing.assert_allclose(vectors, model.embed([texts[0]] * 2), atol=1e-6)


@pytest.mark.slow
def test_the_loss_and_its_gradient_are_sentence_transformers_however_the_batch_is_split(
    bert, tmp_path
):
    names = ("query", "positive", "negative")
    rows = [[f"{x} {name[: 2 + n]}" for name in names] for n, x in enumerate("abcdef")]
    source = write(tmp_path, "a.jsonl", lines(dict(zip(names, x, strict=True)) for x in rows))
    stored = load_model(bert)
    data = read("embedding", source, tokens=stored.tokenizer, train__sequence_length=20)
    batches = data.task.head.batches(data.training, 6, 48)
    objective = data.task.head.objective(Network(stored.network.spec.with_dropout(0, 0)), batches)
    state = bare_state(data.task.head.starting_weights(stored.network, []))
    feed = make_feed(batches.batch(0, 0, 2 * batches.rows))
    (whole, (sums, *_)), (split, _) = (
        gradients_of(TrainStep(objective, OptimizerConfig(), n))(state, feed) for n in (1, 2)
    )

    theirs = sentence_encoder(bert, tmp_path / "theirs").eval()
    features = [theirs.preprocess(list(column)) for column in zip(*rows, strict=True)]
    loss = losses.MultipleNegativesRankingLoss(theirs, scale=10)(features, torch.zeros(6))
    loss.backward()
    assert float(sums["loss"] / sums["targets"]) == pytest.approx(loss.item(), abs=1e-5)
    slope = theirs[0].auto_model.embeddings.position_embeddings.weight.grad.numpy()
    assert_close(whole["embeddings"]["positions"], slope, 1e-4)
    assert_close(split, whole, 1e-5)


@pytest.mark.slow
def test_raw_documents_alone_teach_search_and_a_bad_run_keeps_the_model_it_began_with(
    bert, tmp_path
):
    draw = random.Random(0)
    topics = [
        draw.sample("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ", 3) for _ in range(24)
    ]
    documents, queries = (
        [" ".join(draw.choices([*topic, "the", "the", ","], k=size)) for topic in topics]
        for size in (40, 9)
    )
    folder = beir(tmp_path / "beir", documents, queries, [(n, n, 1) for n in range(24)])

    def train(model, name, rate):
        settings = {"train.epochs": 4, "optimizer.learning_rate": rate, "train.batch_size": 16}
        return rtd_jax.finetune(
            model,
            task="embedding",
            train=folder,
            validation=folder,
            workdir=tmp_path / name,
            settings=settings,
        )

    result = train(bert, "good", 0.003)
    assert result["ndcg_at_10"] > max(0.9, result["before_training"]["ndcg_at_10"] + 0.15)
    model = rtd_jax.load(tmp_path / "good")
    model.export(tmp_path / "out")
    theirs = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    np.testing.assert_allclose(model.embed(TEXTS), theirs.encode(TEXTS), atol=1e-5)
    assert rtd_jax.load(tmp_path / "out").evaluate(folder)["ndcg_at_10"] == result["ndcg_at_10"]

    spoilt = train(model, "bad", 30.0)
    assert (spoilt["best_epoch"], spoilt["ndcg_at_10"]) == (0, result["ndcg_at_10"])
    np.testing.assert_array_equal(rtd_jax.load(tmp_path / "bad").embed(TEXTS), model.embed(TEXTS))
