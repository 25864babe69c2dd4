"""Images in datasets, in the forms that users have."""

import base64
import io
import json
import random
import shutil
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
from PIL import Image

from fleet import ConfigError
from fleet.config import Task, load_config
from fleet.models.images import read_image
from fleet.plan import make_plan
from fleet.recipes.data import lengths
from fleet.recipes.data.problems import fingerprint, opening
from fleet.recipes.task import load_task, prepare_task
from tests.support.models import save, tiny_model


def png(color, size=(8, 8)):
    return read_image(Image.new("RGB", size, color))


def noise(seed, kind="PNG"):
    pixels = random.Random(seed).randbytes(3 * 300**2)
    Image.frombytes("RGB", (300, 300), pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def user(*parts):
    parts = [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]
    return [{"role": "user", "content": parts}]


RED, BLUE = png("red"), png("blue")
URL = "data:image/png;base64," + base64.b64encode(RED).decode()
PLACE = {"type": "image"}


@pytest.fixture(autouse=True)
def _files(in_an_empty_folder):
    Path("set").mkdir()
    Path("set/red.png").write_bytes(RED)
    Path("set/blue.png").write_bytes(BLUE)


def task_of(dataset, **keys):
    return load_task(Task(dataset=dataset, **keys), 0, needs_reward=False, takes_images=True)


def seen(dataset):
    """What the model is given of the first row: texts, and the contents of files."""
    (message,) = opening(task_of(dataset).source.problems[0], Task())
    return [part.get("text") or read_image(part["image"]) for part in message["content"]]


@pytest.mark.parametrize("name", ["set/d.jsonl", "set/d.parquet"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": user("Q", {"type": "image", "image": "red.png"})}, ["Q", RED]),
        ({"prompt": user({"type": "image", "path": "red.png"}, "Q")}, [RED, "Q"]),
        ({"prompt": user({"type": "image", "url": URL}, "Q")}, [RED, "Q"]),
        ({"prompt": user({"type": "image_url", "image_url": {"url": URL}}, "Q")}, [RED, "Q"]),
        ({"prompt": user("Q", PLACE), "image": "red.png"}, ["Q", RED]),
        ({"prompt": user(PLACE, "Q", PLACE), "images": ["blue.png", URL]}, [BLUE, "Q", RED]),
        ({"prompt": user("Q"), "image": {"bytes": None, "path": "red.png"}}, [RED, "Q"]),
        ({"prompt": "Q", "images": ["red.png", "blue.png"]}, [RED, BLUE, "Q"]),
        ({"prompt": "A<image>B", "images": [{"image": "red.png"}]}, ["A", RED, "B"]),
        ({"prompt": [{"role": "user", "content": "Q<image>"}], "images": [URL]}, ["Q", RED]),
    ],
)
def test_each_form_gives_the_model_the_same_parts(name, row, expected, write):
    assert seen(write(name, [row])) == expected


def test_a_csv_file_names_one_image_or_a_list():
    Path("set/a.csv").write_text("prompt,image\nQ,red.png\nnone,\n")
    Path("set/b.csv").write_text("prompt,images\nQ,\"['red.png', 'blue.png']\"\n")
    assert (seen("set/a.csv"), seen("set/b.csv")) == ([RED, "Q"], [RED, BLUE, "Q"])
    assert task_of("set/a.csv").source.problems[1].images == ()


def test_what_datasets_writes_and_loads_is_read():
    features = datasets.Features(prompt=datasets.Value("string"), images=[datasets.Image()])
    rows = datasets.Dataset.from_list([{"prompt": "Q", "images": [{"bytes": RED}]}], features)
    rows.to_parquet("d.parquet")
    rows.save_to_disk("saved")
    Path("set/metadata.jsonl").write_text(json.dumps({"file_name": "red.png", "prompt": "Q"}))
    Path("zipped").mkdir()
    shutil.make_archive("zipped/train", "zip", "set")
    for name in "d.parquet", "saved", "set", "zipped":
        assert seen(name) == [RED, "Q"], name


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "image": "gone.png"}, "there is no image at .*set/gone.png"),
        ({"prompt": "Q", "image": "d.jsonl"}, "an image must be one of PNG"),
        ({"prompt": "Q", "image": "http://127.0.0.1:1/a.png"}, "no image is fetched"),
        ({"prompt": "Q", "image": 7}, "expected a PIL image, a path"),
        ({"prompt": user(PLACE, "Q")}, "its prompt has places for 1 image.* has 0"),
        ({"prompt": "<image>Q", "images": [URL, URL]}, "its prompt has places for 1 .* has 2"),
        ({"prompt": "Q", "images": [URL] * 257}, "a prompt is limited to 256 images"),
        ({"prompt": None, "image": URL}, "'prompt' is empty"),
        ({"prompt": ["Q", {}], "image": URL}, "'prompt' is no valid chat"),
        ({"prompt": [{"role": "assistant", "content": "<image>"}], "image": URL}, ".*it begins"),
    ],
)
def test_a_bad_row_is_named(row, message, write):
    write("set/d.jsonl", [{"prompt": "Q", "image": URL}, row])
    with pytest.raises(ConfigError, match=f"line 2: {message}"):
        task_of("set/d.jsonl")


def test_a_column_of_images_under_another_name_is_pointed_out(write, caplog):
    task_of(write("set/d.jsonl", [{"prompt": "Q", "picture": "red.png"}]))
    assert "line 1: the model is not shown 'picture'" in caplog.text


def test_a_model_that_takes_no_images_refuses_them_but_not_a_containers_name(write, load):
    (problem,) = load(write("d.jsonl", [{"prompt": "Q", "answer": 1, "image": "python:3.11"}]))
    assert problem.row["image"] == "python:3.11"
    for row in {"prompt": "Q", "image": "red.png"}, {"prompt": user({**PLACE, "url": URL})}:
        with pytest.raises(ConfigError, match=r"line 1: .* holds images, and the model takes none"):
            load(write("set/d.jsonl", [row | {"answer": 1}]))
    with pytest.raises(ConfigError, match=r"holds images, which need task.chat"):
        task_of("set/d.jsonl", chat=False)
    with pytest.raises(ConfigError, match=r"shapes needs .* a model that takes images"):
        load("shapes")


@pytest.mark.parametrize("kind", ["PNG", "BMP"])
def test_problems_differ_by_what_their_images_show_wherever_those_are_kept(kind, write):
    first = noise(0, kind)
    (picture := Image.open(io.BytesIO(first))).putpixel((150, 150), (1, 2, 3))
    picture.save("set/second", kind)
    Path("set/first").write_bytes(first)
    names = write("set/a.jsonl", [{"prompt": "Q", "image": one} for one in ("first", "second")])
    held = write("b.parquet", [{"prompt": "Q", "image": {"bytes": first}}])
    task = task_of(names, held_out=held)
    assert [problem.images[0].given.name for problem in task.source.problems] == ["second"]


def test_embedded_images_stay_on_disk_and_reach_a_reward_in_their_column(write):
    contents = [noise(seed) for seed in range(40)]
    write("d.parquet", [{"prompt": "Q", "image": {"bytes": one}} for one in contents])
    problems = task_of("d.parquet").source.problems
    tracemalloc.start()
    problems = [*problems]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(contents[0]) and [p.images[0].given for p in problems] == contents
    assert problems[0].with_contents([RED]).row == {"prompt": "Q", "image": RED}


def test_shapes_are_seeded_and_differ_only_in_their_pictures():
    task = task_of("shapes", held_out=8)
    drawn, again = task.source.draw(1, 24), task_of("shapes", held_out=8).source.draw(1, 24)
    assert drawn == again and len({problem.prompt for problem in drawn}) == 1
    assert len({fingerprint(problem, Task()) for problem in drawn + task.held_out}) == 32
    assert {problem.answer for problem in drawn} == {"triangle", "square", "circle"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = "qwen3_vl", "idefics3"
    return {kind: save(tiny_model(kind), tmp_path_factory.mktemp(kind)) for kind in kinds}


def prepare(model, dataset, *overrides):
    config = {"model": model, "pools": {"r": {}}, "task": {"dataset": dataset}, "run_dir": "run"}
    plan = make_plan(load_config(config, ["engine.max_model_len=512", *overrides]))
    return prepare_task(plan, plan.config.train)[0], plan


@pytest.mark.parametrize("tools", [[], ["task.tools=['tests.support.task:add']"]])
def test_a_prompts_length_counts_its_image_tokens(models, write, tools):
    rows = [{"prompt": "Q", "answer": n, "image": png("red", (n, n))} for n in (32, 64)]
    _, plan = prepare(models["qwen3_vl"], name := write("d.parquet", rows), *tools)
    with pytest.raises(ConfigError, match=r"row 1: its \d+ tokens") as refusal:
        prepare(models["qwen3_vl"], name, "engine.max_model_len=16", *tools)
    small = int(str(refusal.value).split("its ")[1].split()[0])
    plain = plan.encoder(lambda: 512).encode(user({**PLACE, "image": rows[0]["image"]}, "Q"))
    assert small > 200 if tools else small == len(plain)
    task, _ = prepare(models["qwen3_vl"], name, f"task.max_prompt_tokens={small + 11}", *tools)
    assert [problem.answer for problem in task.source.problems] == ["32"]


def test_the_processor_runs_for_few_of_many_sizes(models, write, monkeypatch):
    rows = [{"prompt": "Q", "answer": 1, "image": png("red", (n, 64))} for n in range(256, 512)]
    monkeypatch.setattr(lengths, "EXACT_SIZES", 2)
    monkeypatch.setattr(lengths, "with_images", spy := Mock(wraps=lengths.with_images))
    prepare(models["qwen3_vl"], write("d.parquet", rows))
    assert spy.call_count == 10


def test_a_teacher_must_share_the_vocabulary_and_the_tokens_of_an_image(models, tiny_llama):
    def distil(teacher, *more):
        keys = f"pools.t.model={teacher}", "train.algorithm=distill", *more
        return prepare(models["idefics3"], "shapes", *keys)

    distil(models["idefics3"])
    with pytest.raises(ConfigError, match=r"pools.t.model: a teacher needs the policy's vocab"):
        distil(tiny_llama)
    with pytest.raises(ConfigError, match=r"other tokens of an image .* \(12 against 7\)"):
        distil(models["idefics3"], "pools.t.engine.mm_processor_kwargs.image_seq_len=9")
    blind = save(tiny_model(), Path("blind"))
    shutil.copy(models["idefics3"] / "tokenizer.json", blind)
    with pytest.raises(ConfigError, match=r"pools.t.model: it takes no images"):
        distil(blind)
    with pytest.raises(ConfigError, match=r"pools.t.model: it takes no images"):
        distil(models["idefics3"], "pools.t.engine.language_model_only=true")
    with pytest.raises(ConfigError, match="must score rollouts of up to 512"):
        distil(models["idefics3"], "pools.t.engine.max_model_len=64")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("language_model_only=true", "the model takes none"),
        ("limit_mm_per_prompt.image=0", "the model takes none"),
        ("limit_mm_per_prompt.image.count=1", "row 2: it has 2 images, .* r takes 1"),
    ],
)
def test_more_images_than_the_engines_take_are_refused(models, write, limit, message):
    rows = [{"prompt": "Q", "answer": 1, "images": [png("red")] * count} for count in (1, 2, 1)]
    prepare(models["qwen3_vl"], name := write("d.parquet", rows))
    with pytest.raises(ConfigError, match=message):
        prepare(models["qwen3_vl"], name, f"engine.{limit}")


def test_a_vision_model_without_a_processor_serves_only_text(models):
    ignored = shutil.ignore_patterns("*processor_config.json")
    bare = shutil.copytree(models["idefics3"], "bare", ignore=ignored)
    with pytest.raises(ConfigError, match=r"^model: .* its folder has no processor"):
        prepare(bare, "sums")
    prepare(bare, "sums", "engine.language_model_only=true")


def test_a_judges_template_is_tried_with_its_arguments(models, tiny_llama):
    judged = f"pools.judge.model={tiny_llama}", "task.reward=tests.support.task:judged"
    prepare(models["idefics3"], "shapes", *judged)
    judge = shutil.copytree(tiny_llama, Path("judge"))
    (judge / "chat_template.jinja").write_text("{{ raise_exception('no') if loud }}")
    loud = f"pools.judge.model={judge}", "pools.judge.chat_template_kwargs.loud=true"
    with pytest.raises(ConfigError, match="the chat template fails with them"):
        prepare(models["idefics3"], "shapes", *judged, *loud)
