"""Tables in JSON: a record a line (`metadata.jsonl`), a list of records, or COCO's layout."""

import json
from collections import defaultdict
from dataclasses import replace

from ltood.data.sources.listed import Finder, read_lines
from ltood.data.sources.settings import NoImages
from ltood.data.sources.table import Column, Table, columns_of
from ltood.errors import InputError


def read_records(finder: Finder) -> Table:
    file = finder.source.location
    lines = read_lines(file)
    is_by_line = file.suffix.lower() != ".json"
    text = "\n".join(f"{line}," if is_by_line and line.strip() else line for line in lines)
    del lines
    try:
        content = json.loads(f"[{text.rstrip()[:-1]}]" if is_by_line else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not {'one JSON record a line' if is_by_line else 'JSON'}: {error}") from error
    del text
    if isinstance(content, dict) and "images" in content:
        try:
            return _coco(content, finder)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not in COCO's layout: {error} is missing or unknown") from error
    if not (isinstance(content, list) and all(isinstance(record, dict) for record in content)):
        raise NoImages(f"{file} lists no images: it is neither a list of records nor in COCO's layout")
    return finder.table_from(columns_of(content))


def _coco(content: dict, finder: Finder) -> Table:
    """Return a row for each image and each category that its annotations give it. `location` is the group."""
    source = finder.source
    categories = content.get("categories", []) if source.labelled else []
    rank = source.label_column if categories and source.label_column in categories[0] else "name"
    names = {str(category["id"]): category[rank] for category in categories}
    labels_of: dict[str, dict[object, None]] = defaultdict(dict)
    for annotation in content.get("annotations", []) if names else []:
        labels_of[str(annotation["image_id"])][names[str(annotation["category_id"])]] = None
    rows = [(image, label) for image in content["images"] for label in labels_of.get(str(image["id"]), [None])]
    wanted = {"location", "split", source.group_column, source.split_column, source.label_column}
    columns = columns_of([image for image, _ in rows], wanted)
    heading = rank if rank == source.label_column else "label"
    columns[heading] = replace(Column.of(label for _, label in rows), place=f"the categories' '{rank}'")
    return finder.table(Column.of(image[source.image_column or "file_name"] for image, _ in rows), columns)
