#!/usr/bin/env python3
"""Writes long documents with questions, from public data sets, for the other benchmarks and for `riffle tune`.

    bench/public_cases.py nq=lost-in-the-middle hotpotqa=KAG --count 50 --chars 100000 > cases.jsonl

A case is a line of {"set", "document", "question", "answers", "evidence"}. Any of the answers is right, and the
evidence is quotations from the document. Each argument is SET=FOLDER, with a checkout from github.com:

  lara         Alibaba-NLP/LaRA (Li et al., 2025): "location" questions on financial reports, novels and papers
  fairytaleqa  uci-soe/FairytaleQAData (Xu et al., 2022): the test stories, joined into books
  nq           nelson-liu/lost-in-the-middle: Natural Questions (Kwiatkowski et al., 2019)
  hotpotqa     OpenSPG/KAG: 100 questions of two hops from HotpotQA (Yang et al., 2018)
  musique      OpenSPG/KAG: 100 questions of two to four hops from MuSiQue (Trivedi et al., 2022)
  xquad        google-deepmind/xquad (Artetxe et al., 2020), in its eleven languages other than English
  python       any folder of Python files, such as /usr/lib/python3.11: a function is asked for by its docstring

The first two have whole documents of about 25,000 tokens, and no evidence. In the others, a question's own passages are
shuffled among those of other questions until the document has --chars characters.
"""

import argparse
import ast
import csv
import gzip
import json
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

MAX_LARA_CHARS = 180_000  # fits a context of 64K tokens, tables of numbers included
MAX_ANSWER_WORDS = 12  # a longer answer cannot be matched by its words
BOOK_CHARS = 90_000


@dataclass(frozen=True)
class Question:
    set: str
    text: str
    answers: list[str]
    passages: list[str]
    evidence: list[str] = field(default_factory=list)
    language: str = "en"


def sentence_with(answer: str, passage: str) -> str:
    """The first sentence that has the answer, or else the whole passage."""
    sentences = re.split(r"(?<=[.!?।])\s+|(?<=。)", passage)
    return next((sentence for sentence in sentences if answer in sentence), passage).strip()


def lara(root: Path) -> Iterator[Question]:
    for kind in ("financial", "book", "paper"):
        for row in map(json.loads, (root / f"datasets/query/32k_{kind}_location.jsonl").read_bytes().splitlines()):
            document = (root / "datasets/32k" / kind / row["file"]).read_text(encoding="utf-8")
            if len(document) <= MAX_LARA_CHARS and len(row["answer"].split()) <= MAX_ANSWER_WORDS:
                yield Question(f"LaRA {kind}", row["question"], [row["answer"]], [document])


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fairytaleqa(root: Path) -> Iterator[Question]:
    data = root / "data-by-train-split"
    books: list[dict[str, str]] = [{}]
    for path in sorted((data / "section-stories/test").glob("*-story.csv")):
        if sum(map(len, books[-1].values())) > BOOK_CHARS:
            books.append({})
        books[-1][path.name.removesuffix("-story.csv")] = "\n\n".join(row["text"] for row in read_csv(path))
    for book in books:
        titles = {name: name.replace("-", " ").title() for name in book}
        document = "\n\n".join(f"{titles[name]}\n\n{text}" for name, text in book.items())
        for name in book:
            for row in read_csv(data / f"questions/test/{name}-questions.csv"):
                answers = [row[f"answer{i}"] for i in range(1, 7) if row[f"answer{i}"]]
                yield Question("FairytaleQA", f'In the story "{titles[name]}": {row["question"]}', answers, [document])


def nq(root: Path) -> Iterator[Question]:
    for row in map(json.loads, gzip.decompress((root / "qa_data/nq-open-oracle.jsonl.gz").read_bytes()).splitlines()):
        title, text = row["ctxs"][0]["title"], row["ctxs"][0]["text"]
        evidence = sentence_with(row["answers"][0], text)
        yield Question("Natural Questions", row["question"] + "?", row["answers"], [f"{title}\n{text}"], [evidence])


def hotpotqa(root: Path) -> Iterator[Question]:
    for row in json.loads((root / "kag/open_benchmark/hotpotqa/data/qa_train.json").read_bytes()):
        articles = dict(row["context"])
        passages = [f"{title}\n{''.join(sentences)}" for title, sentences in articles.items()]
        evidence = [sentence.strip() for title, i in row["supporting_facts"] for sentence in articles[title][i : i + 1]]
        yield Question("HotpotQA", row["question"], [row["answer"]], passages, evidence)


def musique(root: Path) -> Iterator[Question]:
    for row in json.loads((root / "kag/open_benchmark/musique/data/qa_train.json").read_bytes()):
        passages = [f"{paragraph['title']}\n{paragraph['paragraph_text']}" for paragraph in row["paragraphs"]]
        evidence = [
            sentence_with(hop["answer"], row["paragraphs"][hop["paragraph_support_idx"]]["paragraph_text"])
            for hop in row["question_decomposition"]
        ]
        yield Question("MuSiQue", row["question"], [row["answer"], *row["answer_aliases"]], passages, evidence)


def xquad(root: Path) -> Iterator[Question]:
    for path in sorted(set(root.glob("xquad.*.json")) - {root / "xquad.en.json"}):
        for paragraph in (p for article in json.loads(path.read_bytes())["data"] for p in article["paragraphs"]):
            for row in paragraph["qas"]:
                passage, answer = paragraph["context"], row["answers"][0]["text"]
                yield Question(
                    "XQuAD", row["question"], [answer], [passage], [sentence_with(answer, passage)], path.stem
                )


def python(root: Path) -> Iterator[Question]:
    modules = (ast.parse(path.read_bytes()) for path in sorted(root.glob("*.py")))
    for function in (node for module in modules for node in ast.walk(module) if isinstance(node, ast.FunctionDef)):
        summary = " ".join((ast.get_docstring(function) or "").partition("\n\n")[0].split())
        if len(summary.split()) >= 6 and function.name not in summary and len(function.body) > 1:
            del function.body[0]
            code = ast.unparse(function)
            yield Question("Python functions", f"Which function does this: {summary}", [function.name], [code], [code])


READERS: dict[str, Callable[[Path], Iterator[Question]]] = {
    reader.__name__: reader for reader in (lara, fairytaleqa, nq, hotpotqa, musique, xquad, python)
}


def make_document(question: Question, others: list[Question], n_chars: int, rng: random.Random) -> str:
    if not question.evidence:
        return question.passages[0]
    passages = dict.fromkeys(question.passages)
    filler = sorted(
        {p for other in others if other.language == question.language for p in other.passages} - {*passages}
    )
    rng.shuffle(filler)
    n_missing = n_chars - sum(map(len, passages))
    while n_missing > 0:
        if not filler:
            sys.exit(f"{question.set} has too little text for {n_chars} characters; lower --chars")
        n_missing -= len(filler[-1])
        passages[filler.pop()] = None
    return "\n\n".join(rng.sample(list(passages), len(passages)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", metavar="SET=FOLDER")
    parser.add_argument("--count", type=int, default=60, help="the most cases of each set")
    parser.add_argument("--chars", type=int, default=100_000, help="the length of a document made of passages")
    options = parser.parse_args()

    sets: dict[str, list[Question]] = {}
    for name, _, folder in (source.partition("=") for source in options.sources):
        if name not in READERS or not Path(folder).is_dir():
            parser.error(f"{name}={folder} is not SET=FOLDER; the sets are {', '.join(READERS)}")
        questions = list(READERS[name](Path(folder)))
        if not questions:
            parser.error(f"{folder} has no questions of {name}; --help says which checkout it needs")
        for question in questions:
            sets.setdefault(question.set, []).append(question)
    for name, questions in sets.items():
        rng = random.Random(name)
        for index in sorted(rng.sample(range(len(questions)), min(options.count, len(questions)))):
            question = questions[index]
            case = {"set": name, "document": make_document(question, questions, options.chars, rng)}
            print(
                json.dumps(
                    case | {"question": question.text, "answers": question.answers, "evidence": question.evidence}
                )
            )


if __name__ == "__main__":
    main()
