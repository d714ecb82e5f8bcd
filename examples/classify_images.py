"""Make an image classifier faster, within 1% of its accuracy on your own images, and classify a photo.

python examples/classify_images.py photo.jpg --images val --labels val.txt
"""

import argparse
import json
from pathlib import Path

import narrowcast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--model", default="hf://microsoft/resnet-50", help="one without an ONNX file needs [torch]")
    parser.add_argument("--images", type=Path, required=True, help="a folder of a few hundred")
    parser.add_argument("--labels", required=True, help="on each line, a file in that folder and its class number")
    parser.add_argument("--output", type=Path, default=Path("fast-classifier"))
    given = parser.parse_args()

    if not given.output.exists():
        result = narrowcast.optimize(given.model, given.images, labels=given.labels, metric="accuracy", progress=True)
        result.save(given.output)
        print(result)

    # The folder knows how its images were resized and scaled, and has the model's config.
    prepare = narrowcast.load_preprocessor(given.output)
    with narrowcast.load(given.output) as run:
        best = str(run(prepare(given.photo))[0].argmax())
    config = given.output / "config.json"
    names = json.loads(config.read_bytes()).get("id2label", {}) if config.exists() else {}
    print(names.get(best, f"class {best}"))


if __name__ == "__main__":
    main()
