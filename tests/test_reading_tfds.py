"""Data sets that TFDS's own builder prepared.

`fixtures/tfds/harbour` holds `EXAMPLES` as TFRecord files, which TensorFlow 2.22 wrote.
"""

import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from rtd_jax.config.settings import DataConfig
from rtd_jax.data.reading import (
    ReadLog,
    describe_sources,
    format_of,
    read_documents,
    read_json_values,
    read_table,
)
from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder

EXAMPLES = [
    {"text": "The ferry waits for the tide.", "label": "calm"},
    {"text": "Zwölf Möwen folgen dem Boot.", "label": "busy"},
    {"text": "灯塔在雾里亮着。", "label": "calm"},
    {"text": "A gull stole the captain's lunch.", "label": "busy"},
    {"text": "Nobody has labelled this one.", "label": None},
]
FORMS = ["tfrecord", "array_record", "parquet"]
MOOD = tfds.features.ClassLabel(names=["calm", "busy"])


def prepare(folder, name, features, splits, form="parquet", version="1.0.0", configs=()):
    class Local(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)
        BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=config) for config in configs)

        def _info(self):
            described = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=described, disable_shuffling=True)

        def _split_generators(self, _):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    Local.name = name
    shards = min(2, *map(len, splits.values()))
    offline = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    for config in configs or [None]:
        builder = Local(data_dir=folder, file_format=form, config=config)
        builder.download_and_prepare(download_config=offline)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder of data folders, one for each form."""
    root = tmp_path_factory.mktemp("tfds")
    shutil.copytree(Path(__file__).parent / "fixtures" / "tfds", root / "tfrecord")
    rows = [{**example, "label": example["label"] or -1} for example in EXAMPLES]
    for form in FORMS[1:]:
        features = {"text": tfds.features.Text(), "label": MOOD}
        prepare(root / form, "harbour", features, {"train": rows}, form)
    return root


def examples(source, folder):
    table = read_table(source, DataConfig(tfds_dir=str(folder)), ReadLog())
    return [record.fields for record in table]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("", EXAMPLES),
        (":1.0.0:train[1:4]", EXAMPLES[1:4]),
        (":train[:20%]+train[-2:]", EXAMPLES[:1] + EXAMPLES[-2:]),
    ],
)
def test_every_form_gives_its_examples_with_label_names(prepared, form, split, expected):
    assert examples(f"tfds:harbour{split}", prepared / form) == expected
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("form", FORMS)
def test_a_data_folder_may_be_remote(prepared, form, bucket):
    remote = Folder(bucket) / "data"
    shutil.copytree(prepared / form, remote.path)
    for name in Folder(prepared / form).files():
        remote.push(name)
    shutil.rmtree(remote.path)
    assert examples("tfds:harbour", remote) == EXAMPLES


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("damage", ["cut", "emptied", "missing"])
def test_a_damaged_shard_is_refused(prepared, form, damage, tmp_path):
    shutil.copytree(prepared / form, tmp_path / "data")
    [shard] = (tmp_path / "data").rglob("*-00001-of-00002")
    shard.write_bytes(shard.read_bytes()[: 100 if damage == "cut" else 0])
    if damage == "missing":
        shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        examples("tfds:harbour", tmp_path / "data")


def test_one_changed_letter_in_a_tfrecord_is_noticed(prepared, tmp_path):
    shutil.copytree(prepared / "tfrecord", tmp_path / "data")
    [shard] = (tmp_path / "data").rglob("*-00000-of-00002")
    shard.write_bytes(shard.read_bytes().replace(b"Boot", b"Boom"))
    with pytest.raises(UserError, match="record 2 is damaged"):
        examples("tfds:harbour", tmp_path / "data")


def test_a_data_set_serves_as_documents_and_has_a_digest(prepared, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared / "tfrecord"))
    config = DataConfig()
    assert format_of("tfds:harbour", config) == "tfds"
    passages = list(read_documents(["tfds:harbour"], config, ReadLog()))
    assert passages == [(example["text"], True) for example in EXAMPLES]
    whole, same, part = (
        describe_sources([f"tfds:harbour{split}"], config) for split in ("", ":train", ":train[1:]")
    )
    assert whole == same != part


def test_reading_leaves_the_root_logger_as_it_was(prepared, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    examples("tfds:harbour", prepared / "tfrecord")
    assert logging.root.handlers == []


def test_wiki40b_loses_its_markers(tmp_path):
    text = "\n_START_ARTICLE_\nTide\n_START_SECTION_\nUse\n_START_PARAGRAPH_\nUp._NEWLINE_Down."
    features, splits = {"text": tfds.features.Text()}, {"test": [{"text": text}]}
    prepare(tmp_path, "wiki40b", features, splits, configs=["en"])
    assert examples("tfds:wiki40b/en", tmp_path) == [{"text": "Tide\nUse\nUp.\nDown."}]


def test_the_default_config_and_the_newest_version_are_chosen(tmp_path):
    for version in ("1.9.0", "1.10.0"):
        features, splits = {"text": tfds.features.Text()}, {"train": [{"text": version}]}
        prepare(tmp_path, "tides", features, splits, version=version, configs=["low", "high"])
    assert examples("tfds:tides", tmp_path) == [{"text": "1.10.0"}]
    assert examples("tfds:tides/high:1.9.0", tmp_path) == [{"text": "1.9.0"}]
    shutil.rmtree(tmp_path / "tides" / "low")
    with pytest.raises(UserError, match=r"needs a config.*tfds:tides/high"):
        examples("tfds:tides", tmp_path)


def test_nested_features_become_plain_values_with_their_strings_untouched(tmp_path):
    text, sequence = tfds.features.Text(), tfds.features.Sequence
    features = {"tags": sequence(MOOD), "answers": sequence({"text": text, "start": np.int32})}
    example = {"tags": ["busy", "calm"], "answers": {"text": [" e\u0301"], "start": [3]}}
    prepare(tmp_path, "nested", features, {"train": [example]})
    [(origin, value)] = read_json_values(
        "tfds:nested", DataConfig(tfds_dir=str(tmp_path)), ReadLog()
    )
    assert (str(origin), value) == ("tfds:nested, record 1", example)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "tfds:glue/sst2",
            r"tfds build glue/sst2 --data_dir=\S+parquet --file_format=array_record",
        ),
        ("tfds:harbour:2.0.0", r"tfds build harbour:2\.0\.0 "),
        ("tfds:harbour:test", r"no split 'test'.*Its splits are train"),
        ("tfds:harbour:train[a]", r"no split 'train\[a\]'"),
        ("tfds:harbour:train[3:3]", r"or it is empty"),
        ("tfds:", r"not of the form"),
    ],
)
def test_a_wrong_source_is_refused_with_the_remedy(prepared, source, message):
    with pytest.raises(UserError, match=message):
        examples(source, prepared / "parquet")
