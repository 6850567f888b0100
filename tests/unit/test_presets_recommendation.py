"""The readers and metrics of DLRM v2 and v3, on small files in the references' formats."""

import csv
import math

import numpy as np
import pytest
from support.inference import errors_of, infer

from trainbench.config.compose import compose, compose_inference
from trainbench.core.errors import BadInput
from trainbench.inference.dataset import digest_of, opened, samples_of


def dataset_of(preset, path, *overrides):
    config = compose_inference([f"preset={preset}", f"dataset.path={path}", *overrides])
    return opened(config.dataset)


def scores_of(dataset, outputs):
    samples = samples_of(dataset)
    pairs = zip(samples, outputs, strict=True)
    return dataset.score(samples, [dataset.condensed(sample, output) for sample, output in pairs])


def write_day(folder, labels):
    random, rows = np.random.default_rng(0), len(labels)
    sizes = compose(["benchmark=dlrm_dcnv2"]).built_in.workload["ids_per_table"]
    dense = random.random((rows, 13), np.float32)
    ids = {str(n): random.integers(99, size=(rows, k), dtype=np.int32) for n, k in enumerate(sizes)}
    np.save(folder / "day_23_dense.npy", dense)
    np.save(folder / "day_23_labels.npy", np.array(labels, np.int32)[:, None])
    np.savez(folder / "day_23_sparse_multi_hot.npz", **ids)
    return dense, np.hstack(list(ids.values()))


def test_criteo_is_cut_into_as_many_queries_as_mlperf_has():
    from trainbench.inference.datasets.recommendation import query_ends

    config = compose_inference(["preset=dlrm-v2", "dataset.path=/criteo"])
    ends = query_ends(89_137_319, config.dataset.options["query_sizes"])
    assert len(ends) == config.preset.rules.samples == 330_067


def test_queries_are_consecutive_pairs_of_the_first_half_of_the_day(tmp_path):
    dense, ids = write_day(tmp_path, labels := np.arange(2001) % 3 == 0)
    samples = samples_of(dataset_of("dlrm-v2", tmp_path))
    assert {len(sample.answer) % 100 for sample in samples[:-1]} == {0}
    read = [sample.input.read() for sample in samples]
    assert np.array_equal(np.vstack([query[0] for query in read]), dense[:1001])
    assert np.array_equal(np.vstack([query[1] for query in read]), ids[:1001])
    assert np.array_equal(np.hstack([sample.answer for sample in samples]), labels[:1001])
    before = digest_of(samples)
    write_day(tmp_path, ~labels)
    assert digest_of(samples_of(dataset_of("dlrm-v2", tmp_path))) != before


def test_auc_is_over_the_pairs_of_all_queries(tmp_path):
    write_day(tmp_path, [0, 1, 0, 1, 9, 9, 9])
    dataset = dataset_of("dlrm-v2", tmp_path, "dataset.query_sizes=[2]")
    # Each query is in the right order, but only 3 of the 4 pairs of a click and a miss are.
    assert scores_of(dataset, [[0.1, 0.35], np.float32([0.4, 0.8])]) == {"AUC": 75}
    for wrong, message in (([0.5], "1 predictions for a query of 2"), ([1, math.nan], "finite")):
        with pytest.raises(BadInput, match=message):
            scores_of(dataset, [[0.1, 0.2], wrong])


def test_criteo_files_of_another_shape_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"day_23_sparse_multi_hot\.npz is missing"):
        samples_of(dataset_of("dlrm-v2", tmp_path))
    write_day(tmp_path, [0, 1])
    np.save(tmp_path / "day_23_dense.npy", np.zeros((2, 12), np.float32))
    with pytest.raises(BadInput, match=r"day_23_dense\.npy has the shape \(2, 12\)"):
        samples_of(dataset_of("dlrm-v2", tmp_path))


@pytest.fixture
def streaming(tmp_path):
    """Two users, two training timestamps and two more, as the reference's generator writes them."""

    def period(item, ratings="5,1"):
        candidates = ",".join(str(1000 * item + n) for n in range(len(ratings.split(","))))
        return [candidates, ratings, f"{item},{item + 1}", "2,4.0"]

    absent, folder = [""] * 4, tmp_path / "sampled_data"
    users = [  # the first period, timestamps 0 and 1, the evaluation, timestamps 2 and 3
        [period(10), absent, period(30), period(40), period(50, "4,3,5,1"), period(60, "1,5")],
        [period(11), period(21), absent, period(41), absent, period(61, "4,5")],
    ]

    def write(name, rows):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)

    folder.mkdir()
    write("0.csv", [[cell for cells in user for cell in cells] for user in users])
    write("offset.csv", [[f"0,{(folder / '0.csv').read_bytes().index(10) + 1}"]])
    write("requests_per_ts.csv", [["1"], ["0"], ["0,7"], ["0,1,9"]])  # 7 and 9 are in other files
    return folder


def streaming_in(folder):
    return dataset_of("dlrm-v3", folder, "dataset.training_timestamps=2", "dataset.timestamps=4")


def test_a_request_has_the_earlier_periods_but_not_the_evaluation(streaming):
    read = [sample.input.read() for sample in samples_of(streaming_in(streaming.parent))]
    assert [(one.user, one.history.tolist(), one.candidates.tolist()) for one in read] == [
        (0, [10, 11, 30, 31], [50000, 50001, 50002, 50003]),
        (0, [10, 11, 30, 31, 50, 51], [60000, 60001]),
        (1, [11, 12, 21, 22], [61000, 61001]),
    ]
    assert read[0].ratings.tolist() == [2, 4, 2, 4]


def test_dlrm_v3_has_torchrecs_entropy_accuracy_and_session_auc(streaming):
    # The labels are 1 0 1 0, then 0 1, then 1 1. The last request has no AUC.
    outputs = [[0.8, 0.6, 0.5, 0.1], [0.2, 0.9], [0.4, 0.7]]
    cross_entropy = -math.log2(0.8 * 0.4 * 0.5 * 0.9 * 0.8 * 0.9 * 0.4 * 0.7)
    of_the_mean = -(5 * math.log2(5 / 8) + 3 * math.log2(3 / 8))
    assert scores_of(streaming_in(streaming), outputs) == pytest.approx(
        {"AUC": (75 + 100) / 2, "accuracy": 100 * 6 / 8, "NE": 100 * cross_entropy / of_the_mean}
    )
    with pytest.raises(BadInput, match="not logits"):
        scores_of(streaming_in(streaming), [[2.0, 0, 0, 0], *outputs[1:]])


@pytest.mark.parametrize(
    ("name", "message"),
    [("0.csv", "no candidates for user 1"), ("requests_per_ts.csv", "fewer than 4 rows")],
)
def test_streaming_files_that_are_cut_off_are_refused(streaming, name, message):
    (streaming / name).write_bytes((streaming / name).read_bytes()[:-12])
    with pytest.raises(BadInput, match=message):
        samples_of(streaming_in(streaming))


OWN_MODEL = """
class Parity:
    def __init__(self, liked=0):
        self.liked = liked

    def prepare(self, sample):
        return sample.input.read()

    def predict(self, requests):
        return [0.1 + 0.8 * (one.candidates % 2 == self.liked) for one in requests]
"""


@pytest.mark.slow
def test_dlrm_v3_runs_a_users_model_and_says_that_it_has_none(streaming, tmp_path):
    (configs := tmp_path / "configs/system").mkdir(parents=True)
    (configs.parent / "parity.py").write_text(OWN_MODEL)
    (configs / "parity.yaml").write_text("_target_: parity.Parity")
    words = ["preset=dlrm-v3", f"dataset.path={streaming}", "scenario=offline", "duration_s=0.1"]
    words += ["dataset.training_timestamps=2", "dataset.timestamps=4"]
    with pytest.raises(BadInput, match="cannot run DLRM v3's HSTU model"):
        infer(tmp_path / "none", *words)
    # The requests have the AUCs 1 and 0, and 5 of the 8 candidates are right.
    words += ["system=parity", "accuracy.targets.AUC.reference=50"]
    words += ["accuracy.targets.accuracy.reference=62.5", "accuracy.targets.NE.between=[0,200]"]
    result = infer(tmp_path / "right", *words, configs=configs.parent)
    assert (errors_of(result), result.accuracy.score) == ([], 50)
    wrong = infer(tmp_path / "wrong", *words, "system.liked=1", configs=configs.parent)
    assert set(errors_of(wrong)) == {"accuracy"}
