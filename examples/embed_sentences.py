"""Make an embedding model faster, with no labels, and search some sentences with it.

python examples/embed_sentences.py "When does my train leave?"
"""

import argparse
from pathlib import Path

import numpy as np

import narrowcast


def embed(folder: Path, texts: list[str]) -> np.ndarray:
    """The mean of each text's tokens, at unit length, as this model was trained to be read."""
    prepare, rows = narrowcast.load_preprocessor(folder), []
    with narrowcast.load(folder) as run:
        for text in texts:
            rows.append(run(prepare(text))[0][0].mean(axis=0))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query")
    parser.add_argument("--model", default="hf://sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sentences", type=Path, default=Path(__file__).with_name("sentences.txt"))
    parser.add_argument("--output", type=Path, default=Path("fast-embeddings"))
    given = parser.parse_args()

    if not given.output.exists():
        result = narrowcast.optimize(given.model, given.sentences, budget="1%", time_limit=120, progress=True)
        result.save(given.output)
        print(result)

    sentences = given.sentences.read_text(encoding="utf-8").splitlines()
    query, *others = embed(given.output, [given.query, *sentences])
    likeness = np.dot(others, query)
    for index in np.argsort(-likeness)[:3]:
        print(f"{likeness[index]:.2f}  {sentences[index]}")


if __name__ == "__main__":
    main()
