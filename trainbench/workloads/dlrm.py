"""Click prediction with DLRM and the low-rank cross network of DCN V2.

The data is in the DLRM reference's multi-hot format for Criteo, with three files for each day.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
import torch.distributed as dist
from pydantic import Field, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding_bag, pad

from trainbench.core.importing import needing
from trainbench.data.arrays import (
    Array,
    check_shape,
    mapped_bytes,
    mapped_npy,
    parse_npy,
    problems_of,
    reading,
    zip_offsets,
)
from trainbench.workloads.base import Batch, Indices, Splits, Workload
from trainbench.workloads.synthetic import multi_hot_ids

with needing("dlrm"):
    from torchmetrics.functional.classification import binary_auroc

SAVED_SHAPE, TABLES = "dlrm.json", "tables.weight"  # the file beside model.pt, and a key in that
GATHERED_ROWS = 2**18  # at a time, since the whole tables may not fit on one GPU


class Dlrm(Workload):
    in_order: ClassVar[bool] = True

    days: int = Field(ge=2, description="The number of days of data.")
    dense_features: PositiveInt = Field(description="The number of dense features.")
    table_rows: list[PositiveInt] = Field(min_length=1, description="Each table's rows.")
    ids_per_table: list[PositiveInt] = Field(description="A sample's ids in each table.")
    bottom: list[PositiveInt] = Field(
        min_length=1, description="The bottom MLP's widths; the last is also the embedding size."
    )
    cross_layers: PositiveInt = Field(description="The number of cross layers.")
    cross_rank: PositiveInt = Field(description="The rank of a cross layer.")
    top: list[PositiveInt] = Field(min_length=1, description="The top MLP's widths.")

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        if len(self.table_rows) != len(self.ids_per_table):
            raise ValueError("table_rows and ids_per_table must be equally long")
        return self

    @property
    def crossed(self) -> int:
        """The width of the cross layers: one vector per table, and one for the dense features."""
        return (len(self.table_rows) + 1) * self.bottom[-1]

    def model(self) -> nn.Module:
        return CrossNetwork(self)

    def sharded_parameters(self, model: Any) -> list[nn.Parameter]:
        return [model.tables.weight]

    def sharded_state(self, model: Any) -> dict[str, torch.Tensor]:
        return {TABLES: model.tables.gathered()}

    def save(self, weights: dict[str, torch.Tensor], to: Path, folder: Path) -> None:
        super().save(weights, to, folder)
        (to / SAVED_SHAPE).write_text(self.model_dump_json(indent=2))

    def compiled_parts(self, model: Any) -> list[nn.Module]:
        return [model.bottom, *model.crosses, model.top]

    def synthetic(self, size: int) -> Batch:
        tables = zip(self.table_rows, self.ids_per_table, strict=True)
        return {
            "dense": torch.rand(size, self.dense_features),
            "labels": torch.randint(2, (size,), dtype=torch.int32),
            "ids": torch.cat([multi_hot_ids(rows, size, count) for rows, count in tables], dim=1),
        }

    def open(self, folder: Path) -> Splits:
        return open_clicks(folder, self.days, self.dense_features, self.ids_per_table)

    def file_problems(self, folder: Path) -> Iterator[str]:
        check_day = partial(open_day, folder, self.dense_features, self.ids_per_table)
        return problems_of(*(partial(check_day, number) for number in range(self.days)))

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        logits = model(batch["dense"], batch["ids"])
        return binary_cross_entropy_with_logits(logits, batch["labels"].float())

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return torch.stack([model(batch["dense"], batch["ids"]), batch["labels"].float()], dim=1)

    def quality(self, rows: torch.Tensor) -> float:
        if not rows.isfinite().all():
            return torch.nan
        logits, labels = rows.to("cuda" if torch.cuda.is_initialized() else "cpu").T
        return binary_auroc(logits.sigmoid(), labels.long()).item()


class CrossNetwork(nn.Module):
    def __init__(self, shape: Dlrm) -> None:
        super().__init__()
        self.tables = ShardedTables(shape.table_rows, shape.ids_per_table, shape.bottom[-1])
        self.bottom = _perceptron([shape.dense_features, *shape.bottom])
        self.crosses = nn.ModuleList(
            _low_rank(shape.crossed, shape.cross_rank) for _ in range(shape.cross_layers)
        )
        self.top = _perceptron([shape.crossed, *shape.top]).append(nn.Linear(shape.top[-1], 1))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(dense)
        crossed = features = torch.cat([dense, self.tables(ids).flatten(1).to(dense)], dim=1)
        for cross in self.crosses:
            crossed = features * cross(crossed) + crossed
        logits: torch.Tensor = self.top(crossed)
        return logits.squeeze(1).float()


def load_saved(folder: Path, device: str, dtype: torch.dtype) -> tuple[Dlrm, CrossNetwork]:
    """The model that `benchmark.save` wrote, whole and on one device."""
    with reading(folder):
        shape = Dlrm.model_validate_json((folder / SAVED_SHAPE).read_bytes())
        saved = torch.load(folder / "model.pt", weights_only=True, mmap=True)
        weights = {name: tensor.to(device, dtype, copy=True) for name, tensor in saved.items()}
        with torch.device("meta"):
            network = CrossNetwork(shape)
        with torch.device(device):  # without columns, so that there is nothing to initialise
            network.tables = ShardedTables(shape.table_rows, shape.ids_per_table, width=0)
        network.tables.weight = nn.Parameter(weights.pop(TABLES), requires_grad=False)
    network.load_state_dict(weights, assign=True)
    return shape, network.eval()


def _perceptron(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(
        *(part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU()))
    )


def _low_rank(width: int, rank: int) -> nn.Sequential:
    down, up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width)
    nn.init.xavier_normal_(down.weight)
    nn.init.xavier_normal_(up.weight)
    nn.init.zeros_(up.bias)
    return nn.Sequential(down, up)


# This is the default, but Adagrad's sparse step warns unless it is stated.
torch.sparse.check_sparse_tensor_invariants.disable()


class ShardedTables:
    """Embedding tables that are sharded by column, so that skewed ids do not unbalance the ranks.

    A rank looks up the ids of all ranks' samples, then sends each rank its samples' sums. This is
    not a Module, because DeepSpeed must neither broadcast the shards nor average their gradients.
    """

    def __init__(self, rows: list[int], ids_per_table: list[int], width: int) -> None:
        # The weightless copy, whose FLOPs are counted, runs on one rank alone.
        distributed = dist.is_initialized() and torch.get_default_device().type != "meta"
        rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        device = torch.device("cuda") if distributed and dist.get_backend() == "nccl" else None
        edges = [width * number // self.ranks for number in range(self.ranks + 1)]
        self.widths = [end - start for start, end in pairwise(edges)]
        self.weight = torch.nn.Parameter(torch.empty(sum(rows), self.widths[rank], device=device))
        if not self.weight.is_meta:
            _initialise(self.weight, rows, first_column=edges[rank])

        def per_id(values: list[int]) -> torch.Tensor:
            repeated = [
                value for value, n in zip(values, ids_per_table, strict=True) for _ in range(n)
            ]
            return torch.tensor(repeated, device=device)

        # For each of a sample's ids: the size of its table, and where that starts in `weight`.
        self.rows, self.first_rows = per_id(rows), per_id([0, *accumulate(rows[:-1])])
        self.first_ids = torch.tensor([0, *accumulate(ids_per_table[:-1])], device=device)

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        """From (samples, ids) to (samples, tables, width). All ranks need equal batch sizes."""
        if self.ranks == 1:
            return self._pooled(ids)
        gathered = ids.new_empty(self.ranks, *ids.shape)
        dist.all_gather(list(gathered), ids.contiguous())
        sums = self._pooled(gathered.flatten(0, 1))
        return cast(torch.Tensor, cast(Any, _ColumnsToSamples).apply(sums, self.widths))

    @torch.no_grad()
    def gathered(self) -> torch.Tensor:
        """All columns, in the CPU memory of rank 0. Every rank must call this."""
        if self.ranks == 1:
            return self.weight.detach().cpu()
        is_first = dist.get_rank() == 0
        whole = torch.empty(len(self.weight) if is_first else 0, sum(self.widths))
        for start in range(0, len(self.weight), GATHERED_ROWS):
            rows = slice(start, start + GATHERED_ROWS)
            own = pad(self.weight[rows], (0, max(self.widths) - self.weight.shape[1]))
            parts = [torch.empty_like(own) for _ in self.widths] if is_first else None
            dist.gather(own, parts, dst=0)
            if parts:
                columns = [part[:, :width] for part, width in zip(parts, self.widths, strict=True)]
                whole[rows] = torch.cat(columns, dim=1)
        return whole

    def _pooled(self, ids: torch.Tensor) -> torch.Tensor:
        starts = torch.arange(0, ids.numel(), ids.shape[1], device=ids.device)[:, None]
        if not self.weight.shape[1]:  # more ranks than columns
            return self.weight[:1].expand(len(ids), len(self.first_ids), 0)
        rows, bags = ids % self.rows + self.first_rows, starts + self.first_ids
        sums = embedding_bag(rows.flatten(), self.weight, bags.flatten(), mode="sum", sparse=True)
        return sums.view(*bags.shape, -1)


@torch.no_grad()
def _initialise(weight: torch.Tensor, rows: list[int], first_column: int) -> None:
    """Uniform within 1 / sqrt(rows). Each column has its own seed, so sharding changes nothing."""
    seed, generator = int(torch.randint(2**31, ())), torch.Generator(weight.device)
    for column in range(weight.shape[1]):
        generator.manual_seed(seed + first_column + column)
        for table in weight.split(rows):
            uniform = torch.rand(len(table), generator=generator, device=weight.device)
            table[:, column] = (2 * uniform - 1) * len(table) ** -0.5


class _ColumnsToSamples(torch.autograd.Function):
    """An all-to-all from this rank's columns of all samples to all columns of its own samples."""

    @staticmethod
    def forward(context: Any, sums: torch.Tensor, widths: list[int]) -> torch.Tensor:
        context.widths, context.shape = widths, sums.shape
        samples, tables = len(sums) // len(widths), sums.shape[1]
        sizes = [samples * tables * width for width in widths]
        received = sums.new_empty(sum(sizes))
        dist.all_to_all_single(received, sums.flatten(), sizes, _even_split(sums, len(widths)))
        parts = zip(received.split(sizes), widths, strict=True)
        return torch.cat([part.view(samples, tables, width) for part, width in parts], dim=2)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        ranks = len(context.widths)
        parts = [part.flatten() for part in gradient.split(context.widths, dim=2)]
        received = gradient.new_empty(context.shape)
        sizes = [len(part) for part in parts]
        dist.all_to_all_single(
            received.view(-1), torch.cat(parts), _even_split(received, ranks), sizes
        )
        return received / ranks, None  # each rank's loss is the mean of its own samples


def _even_split(tensor: torch.Tensor, ranks: int) -> list[int]:
    return [tensor.numel() // ranks] * ranks


@dataclass
class Day:
    dense: Array
    labels: Array
    sparse: list[Array]  # for each feature, a fixed number of ids per sample


class Clicks:
    def __init__(self, days: list[Day], count: int | None = None) -> None:
        self.days = days
        self.starts = np.cumsum([0, *(len(day.labels) for day in days)])
        self.count = int(self.starts[-1]) if count is None else count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Indices) -> Batch:
        # A batch is one contiguous slice, unless it crosses the end of a day.
        days = self.starts.searchsorted(indices, side="right") - 1
        breaks = np.flatnonzero((indices[1:] != indices[:-1] + 1) | (days[1:] != days[:-1])) + 1
        dense, labels, ids = [], [], []
        for first, end in zip([0, *breaks], [*breaks, len(indices)], strict=True):
            day, start = self.days[days[first]], indices[first] - self.starts[days[first]]
            rows = slice(start, start + end - first)
            dense.append(day.dense[rows])
            labels.append(day.labels[rows, 0])
            ids.append(np.concatenate([feature[rows] for feature in day.sparse], axis=1))
        parts = {"dense": dense, "labels": labels, "ids": ids}
        return {name: torch.from_numpy(np.concatenate(part)) for name, part in parts.items()}


def open_clicks(folder: Path, days: int, dense: int, ids_per_table: list[int]) -> Splits:
    """The last day is held out, and its first half is the validation set."""
    *train, last = (open_day(folder, dense, ids_per_table, number) for number in range(days))
    return Splits(Clicks(train), Clicks([last], (len(last.labels) + 1) // 2))


def open_day(folder: Path, dense: int, ids_per_table: Sequence[int], number: int) -> Day:
    stem = f"day_{number}"
    archive = folder / f"{stem}_sparse_multi_hot.npz"
    with reading(archive):
        content, offsets = mapped_bytes(archive), zip_offsets(archive)
        sparse = [
            parse_npy(content[offsets[f"{feature}.npy"] :]) for feature in range(len(ids_per_table))
        ]
    day = Day(
        mapped_npy(folder / f"{stem}_dense.npy"), mapped_npy(folder / f"{stem}_labels.npy"), sparse
    )
    rows = len(day.dense)
    check_shape(folder / f"{stem}_dense.npy", day.dense.shape, (rows, dense))
    check_shape(folder / f"{stem}_labels.npy", day.labels.shape, (rows, 1))
    for feature, (ids, size) in enumerate(zip(sparse, ids_per_table, strict=True)):
        check_shape(f"{feature}.npy in {archive}", ids.shape, (rows, size))
    return day
