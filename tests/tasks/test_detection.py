from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from narrowcast.errors import InputError
from narrowcast.tasks.detection.task import Detection
from narrowcast.tasks.registry import METRICS, guess_task
from narrowcast.tasks.task import Example

from judging import clues_of, loss_of, score_of

HEIGHT, WIDTH = 64, 96
FEEDS = {"images": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)}
CELLS = np.array([(x, y, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)], np.float32)
BOXES, CLASSES, SCORES = np.array([[8.0, 4, 40, 28], [50, 30, 90, 60]]), np.array([2, 0]), np.array([0.9, 0.6])
LABEL = np.c_[BOXES, CLASSES, CLASSES + 1, [0, 0]][None]
SIZE = np.array([WIDTH, HEIGHT] * 2)


def centred(boxes):
    return np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]


def anchors(count, boxes, scores, background):
    rows = np.zeros((count, 4 + scores.shape[1]))
    rows[:, :4], rows[:, 4:] = boxes[0], background
    rows[[5, 100]] = np.c_[boxes, scores]
    return rows[None]


def heads(boxes=BOXES, scores=SCORES):
    """The same two objects, as each kind of detector gives them."""
    one_hot, cells = np.eye(3)[CLASSES], CELLS[[5, 100]]
    with_objectness, weighted, centres = np.c_[scores, one_hot], one_hot * scores[:, None], centred(boxes)
    raw = np.c_[centres[:, :2] / cells[:, 2:] - cells[:, :2], np.log(centres[:, 2:] / cells[:, 2:])]
    queries = np.r_[np.c_[weighted, 1 - scores], [[0, 0, 0, 1]] * 6]
    spare = np.tile([0.5, 0.5, 0.1, 0.1], (6, 1))
    sparse = np.r_[weighted, np.zeros((6, 3))] + np.array([1e-5, 1e-5, 1e-4])
    forms = {
        "YOLOX raw": {"output": anchors(len(CELLS), raw, with_objectness, [0, 0.3, 0.2, 0.1])},
        "YOLOX": {"output": anchors(len(CELLS), centres, with_objectness, [0, 0.3, 0.2, 0.1])},
        "YOLOv5": {"output": anchors(3 * len(CELLS), centres, with_objectness, [0, 0.3, 0.2, 0.1])},
        "YOLOv8": {"output0": anchors(len(CELLS), centres, weighted, 1e-5).transpose(0, 2, 1)},
        "YOLOv8 shares": {"output0": anchors(len(CELLS), centres / SIZE, weighted, 1e-5)},
        "DETR": {"logits": np.log(queries + 1e-9)[None], "pred_boxes": np.r_[centres / SIZE, spare][None]},
        "SSD": {"scores": np.roll(queries, 1, axis=1)[None], "boxes": np.r_[boxes / SIZE, spare * [0, 0, 1, 1]][None]},
        "DETR sigmoid": {
            "logits": (np.log(sparse) - np.log1p(-sparse))[None],
            "pred_boxes": np.r_[centres / SIZE, spare][None],
        },
        "RT-DETR": {"dets": np.c_[np.r_[centres / SIZE, spare], sparse][None]},
        "YOLOX sure": {"output": anchors(len(CELLS), centres, np.c_[[1, 1], weighted], [1, 0, 0, 0])},
        "a list apart": {"boxes": boxes, "labels": CLASSES, "scores": scores},
        "a list table": {"dets": np.r_[np.c_[boxes, scores, CLASSES], np.zeros((3, 6))][None]},
        "a list numbered": {"dets": np.c_[[0, 0], boxes, CLASSES, scores]},
        "a list y first": {
            "detection_boxes": np.r_[(boxes / SIZE)[:, [1, 0, 3, 2]], [[0, 0, 1, 1]]][None],
            "detection_anchor_indices": np.array([[700, 9, 31]]),
            "detection_classes": np.r_[CLASSES + 1, 1][None],
            "detection_scores": np.r_[scores, 0.99][None],
            "num_detections": np.array([2]),
        },
    }
    return {name: {key: part.astype(np.float32) for key, part in outputs.items()} for name, outputs in forms.items()}


@pytest.mark.parametrize("form", heads())
def test_each_head_is_guessed_and_finds_the_objects(form):
    outputs = heads()[form]
    task = guess_task(clues_of(FEEDS, outputs, label=LABEL))
    assert f"read as {form.split()[0]}" in task.reading
    assert score_of(task, FEEDS, outputs, LABEL) == pytest.approx(1)
    assert loss_of(task, FEEDS, outputs, outputs) == pytest.approx(0, abs=1e-9)
    # The second object's score halves: 0.3 squared, of 0.9 squared and 0.6 squared and the least worth.
    assert loss_of(task, FEEDS, outputs, heads(scores=np.array([0.9, 0.3]))[form]) == pytest.approx(
        0.09 / 1.22, rel=0.01
    )
    assert loss_of(task, FEEDS, outputs, heads(BOXES + 0.1)[form]) < 0.005
    assert loss_of(task, FEEDS, outputs, heads(BOXES + 4)[form]) > 0.4
    assert loss_of(task, FEEDS, outputs, heads(scores=np.array([1e-6, 1e-6]))[form]) > 0.9
    assert loss_of(task, FEEDS, outputs, heads(scores=np.array([0.9, np.nan]))[form]) == np.inf


def test_a_list_may_change_its_length_and_order():
    outputs = heads()["a list apart"]
    task = Detection.of(clues_of(FEEDS, outputs))
    assert loss_of(task, FEEDS, outputs, {key: part[::-1] for key, part in outputs.items()}) == pytest.approx(0)
    assert loss_of(task, FEEDS, outputs, {key: part[:1] for key, part in outputs.items()}) == pytest.approx(0.36 / 1.22)
    assert loss_of(task, FEEDS, outputs, {key: part[:0] for key, part in outputs.items()}) > 0.95
    assert loss_of(task, FEEDS, outputs, {key: part[[0, 0, 1]] for key, part in outputs.items()}) > 0.6


@pytest.mark.parametrize("shape", [(1, 10), (1, 197, 64), (1, len(CELLS), 8), (1, 4, HEIGHT, WIDTH)])
def test_other_outputs_are_not_taken_for_detections(shape):
    clues = clues_of(FEEDS, {"y": np.random.default_rng(0).standard_normal(shape, np.float32)})
    assert guess_task(clues) is None
    with pytest.raises(InputError, match="The task detection needs"):
        Detection.of(clues)


def test_a_float_model_that_finds_nothing_is_refused():
    with pytest.raises(InputError, match=r"finds nothing.*--pixel-scale"):
        Detection.of(clues_of(FEEDS, heads(scores=np.array([0.01, 0.02]))["YOLOX"]))


def clues_of_images(outputs, labels):
    examples = [Example(FEEDS, list(one.values()), label) for one, label in zip(outputs, labels, strict=True)]
    return replace(
        clues_of(FEEDS, outputs[0]),
        run_examples=lambda places: [examples[place] for place in places if place < len(examples)],
        first_labels=lambda: labels,
    )


@pytest.mark.parametrize(("empty", "is_labelled"), [(20, False), (100, True)])
def test_the_first_images_may_all_be_empty(empty, is_labelled):
    outputs = [heads(scores=np.array([0.01, 0.02]))["YOLOX"]] * empty + [heads()["YOLOX"]]
    labels = [np.full((1, 1, 7), -1.0)] * empty + [LABEL] if is_labelled else [None] * len(outputs)
    assert score_of(Detection.of(clues_of_images(outputs, labels)), FEEDS, outputs[-1], LABEL) == pytest.approx(1)


@pytest.mark.parametrize(("category", "number"), [(18, 16), (13, 12), (18, 18)])
def test_labels_may_hold_only_some_of_a_models_classes(category, number):
    """The first images show only a class on which several numberings agree."""
    first = int(category == number)
    outputs = [{"boxes": BOXES, "labels": np.array([one, 70]), "scores": SCORES} for one in [first] * 12 + [number]]
    labels = [np.array([[[*BOXES[0], *numbers, 0]]]) for numbers in [(0, 1)] * 12 + [(1, category)]]
    task = Detection.of(clues_of_images(outputs, labels))
    assert [score_of(task, FEEDS, outputs[place], labels[place]) for place in (0, -1)] == pytest.approx([1, 1])


def test_a_negative_width_does_not_make_pixels_logarithms():
    outputs = heads()["YOLOv8"]
    outputs["output0"][0, 2, 0] = -0.3
    assert score_of(Detection.of(clues_of(FEEDS, outputs)), FEEDS, outputs, LABEL) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(4))
def test_map_is_what_pycocotools_gives(seed):
    random, images = np.random.default_rng(seed), 12
    corners = random.uniform(0, 60, (images, 6, 2))
    boxes = np.concatenate([corners, corners + random.uniform(10, 50, corners.shape)], axis=-1)
    truth = np.dstack([boxes, random.integers(-1, 4, (images, 6)), random.random((images, 6)) < 0.15])
    found = truth[:, random.integers(6, size=20)]
    found[..., :4] += random.normal(0, 1.5, (images, 20, 4))
    found[..., 4] = np.where(random.random((images, 20)) < 0.2, random.integers(5, size=(images, 20)), found[..., 4])
    found[..., 5] = -np.sort(-random.random((images, 20), np.float32))

    def records(tables):
        rows = [(image, row) for image, table in enumerate(tables) for row in table if row[4] >= 0]
        return [
            ({"image_id": image, "category_id": int(row[4]), "bbox": [*row[:2], *row[2:4] - row[:2]]}, row[5])
            for image, row in rows
        ]

    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": number} for number in range(5)],
        "annotations": [
            {**one, "id": number, "area": 1, "iscrowd": int(crowd)}
            for number, (one, crowd) in enumerate(records(truth), 1)
        ],
    }
    coco.createIndex()
    judge = COCOeval(coco, coco.loadRes([{**one, "score": score} for one, score in records(found)]), "bbox")
    for step in (judge.evaluate, judge.accumulate, judge.summarize):
        step()
    assert 0.05 < judge.stats[0] < 0.95
    assert METRICS["map"].score(METRICS["map"].tally(found, truth)) == pytest.approx(judge.stats[0], abs=1e-9)


def test_sure_examples_do_not_hide_the_loss_of_less_sure_objects():
    sure, unsure = (heads(scores=np.array(scores))["a list apart"] for scores in ([0.95, 0.94], [0.9, 0.6]))
    task = Detection.of(clues_of(FEEDS, sure, computed_shape=True))
    assert loss_of(task, FEEDS, unsure, {key: part[:1] for key, part in unsure.items()}) > 0.15


def test_every_row_of_a_long_list_counts():
    rows = np.c_[
        np.arange(300), np.zeros(300), np.arange(300) + 1, np.ones(300), np.linspace(0.9, 0.8, 300), np.zeros(300)
    ]
    task, fewer = Detection.of(clues_of(FEEDS, {"dets": rows[None]})), rows * (np.arange(300) < 100)[:, None]
    assert loss_of(task, FEEDS, {"dets": rows[None]}, {"dets": fewer[None]}) > 0.6


def test_a_classifiers_five_best_are_no_box():
    assert guess_task(clues_of(FEEDS, {"probs": np.array([[0.4, 0.2, 0.15, 0.1, 0.06]])}, is_ranked=True)) is None
