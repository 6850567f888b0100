"""Vision and language: choosing a product's category from its photograph and description."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.core.findings import Finding, warning
from trainbench.core.importing import needing
from trainbench.inference.dataset import Dataset
from trainbench.inference.datasets import shapes
from trainbench.inference.samples import Sample

SPLITS = ("train", "test")  # in the order in which the reference joins them
SEPARATOR = " > "
TEXTS = ("product_title", "product_description", "potential_product_categories")
IMAGE, CATEGORY = "product_image", "ground_truth_category"
PLACEHOLDER = re.compile(rf"\{{({'|'.join(TEXTS)})\}}")
ROWS_AT_A_TIME = 256
STICKERS = {
    "red": "Warm > Red",
    "yellow": "Warm > Yellow",
    "green": "Cool > Green",
    "blue": "Cool > Blue",
}


class Product(BaseModel):
    """What a reply must consist of."""

    model_config = ConfigDict(extra="forbid")

    category: str = Field(description='One of the offered categories, whole, with its " > ".')
    brand: str = Field(description="Who makes the product.")
    is_secondhand: bool = Field(description="Whether the product has been used before.")


TEMPLATE = {
    "system": (
        "You catalogue products for a shop. Work out the category and the brand of the user's "
        "product, and whether it is second-hand. Of the categories on offer, pick the single one "
        "that describes it most exactly. A description may be mixed with HTML, CSS or scripts: "
        "use the facts in them and ignore the markup.\n\nReply with one JSON object, without a "
        "code fence or any other text. This is its schema:\n"
        + json.dumps(Product.model_json_schema(), indent=2)
    ),
    "user": (
        "Title:\n{product_title}\n\nDescription:\n{product_description}\n\n"
        "Categories on offer:\n{potential_product_categories}\n"
    ),
}


class Catalogue(Dataset):
    """Shopify's product catalogue, as the Parquet files of its Hugging Face repository."""

    def __init__(self, path: Path, template: str | None = None) -> None:
        self.path, self.template = path, _read_template(template) if template else TEMPLATE

    def samples(self) -> list[Sample]:
        return [Sample(self._chat(row), row[CATEGORY]) for row in self.rows()]

    def rows(self) -> Iterator[dict[str, Any]]:
        with needing("presets"):
            from pyarrow.parquet import ParquetFile

        files = [file for split in SPLITS for file in sorted(self.path.rglob(f"{split}*.parquet"))]
        if not files:
            raise BadInput(
                f"dataset.path should be a folder with the train-*.parquet and test-*.parquet of "
                f"Shopify/product-catalogue, and {self.path} has none."
            )
        columns = [*TEXTS, IMAGE, CATEGORY]
        for file in files:
            with ParquetFile(file) as table:
                if missing := set(columns) - set(table.schema_arrow.names):
                    raise BadInput(f"{file} lacks the column {min(missing)}.")
                for batch in table.iter_batches(ROWS_AT_A_TIME, columns=columns):
                    for row in batch.to_pylist():
                        if not (row[CATEGORY] and row[IMAGE] and row[IMAGE]["bytes"]):
                            raise BadInput(f"{file} has a product without an image or a category.")
                        yield row

    def _chat(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        text = PLACEHOLDER.sub(lambda found: str(row[found[1]]), self.template["user"])
        parts = [
            {"type": "text", "text": text},
            {"type": "image_url", "image_url": {"url": _data_url(row[IMAGE]["bytes"])}},
        ]
        system = self.template.get("system")
        opening = [{"role": "system", "content": system}] if system else []
        return [*opening, {"role": "user", "content": parts}]

    def category_in(self, reply: str) -> str | None:
        """As in the reference, a reply counts only if all of it fits the schema."""
        try:
            return Product.model_validate_json(reply).category
        except ValidationError:
            return None

    def score_names(self) -> Sequence[str]:
        return ("hierarchical_f1", "unreadable_replies")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        chosen = [self.category_in(str(output)) for output in outputs]
        return {
            "hierarchical_f1": hierarchical_f1(chosen, [sample.answer for sample in samples]),
            "unreadable_replies": chosen.count(None),
        }

    def caveats(self) -> list[Finding]:
        if self.template is not TEMPLATE:
            return []
        message = (
            "The prompt asks for the same as MLPerf's reference, but in other words, so the F1 "
            "and the prompt lengths may differ. Give the reference's wording as dataset.template."
        )
        return [warning("other_metric", message)]


class TinyCatalogue(Catalogue):
    """Drawn stickers, filed by colour. A tiny model cannot keep to a schema, so it uses words."""

    def __init__(self) -> None:
        self.template = {"user": "Name the color. Answer briefly."}

    def rows(self) -> Iterator[dict[str, Any]]:
        for colour, shape in shapes.KINDS:
            Image.fromarray(shapes.drawing(colour, shape, 128)).save(file := BytesIO(), "PNG")
            yield {IMAGE: {"bytes": file.getvalue()}, CATEGORY: STICKERS[colour]}

    def category_in(self, reply: str) -> str | None:
        found = re.search("|".join(STICKERS), reply.lower())
        return STICKERS[found[0]] if found else None


def hierarchical_f1(chosen: Sequence[str | None], true: Sequence[str]) -> float:
    """F1 over the levels of all paths. A level is right only if those above it are right too.

    None counts as a path that is as long as the true one, and wholly wrong.
    """
    right = total = 0
    for ours, theirs in zip(chosen, true, strict=True):
        expected = _levels(theirs)
        if ours is None:
            total += 2 * len(expected)
        else:
            matches = (a == b for a, b in zip(_levels(ours), expected, strict=False))
            right += sum(takewhile(bool, matches))
            total += len(_levels(ours)) + len(expected)
    return 2 * right / total


def _levels(path: str) -> list[str]:
    return [level.strip() for level in path.split(SEPARATOR)]


def _data_url(content: bytes) -> str:
    kind = Image.open(BytesIO(content)).get_format_mimetype()  # this reads only the header
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _read_template(path: str) -> dict[str, str]:
    try:
        template = yaml.safe_load(expanded(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BadInput(f"Cannot read dataset.template: {error}") from error
    if not (
        isinstance(template, dict)
        and template.keys() == TEMPLATE.keys()
        and all(isinstance(text, str) for text in template.values())
        and set(PLACEHOLDER.findall(template["user"])) == set(TEXTS)
    ):
        raise BadInput(
            "dataset.template should be a YAML file with the texts `system` and `user`, and `user` "
            f"should contain {', '.join(f'{{{name}}}' for name in TEXTS)}."
        )
    return template
