"""Attributes of objects that may hold their real class, under a label such as `object`."""

import re
from functools import lru_cache

import numpy as np

from varifocal.data.account import Account
from varifocal.data.labels import Labels
from varifocal.data.layout import Part
from varifocal.records import DataError

_CLASS_WORDS = re.compile(
    r"(?!is|has|num).*(class|label|categor(y|ies)|species)(e?s|name|id|idx|index|no|num|str|type)?"
)


@lru_cache(1024)
def names_a_class(name: str) -> bool:
    """Whether a column or an attribute is called as the class often is."""
    return bool(_CLASS_WORDS.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def may_be_class(name: str, part: Part) -> bool:
    return name == part.columns.label if part.columns else names_a_class(name)


def settle_classes(labels: Labels, values: dict[str, dict[int, object]], part: Part, account: Account) -> None:
    """`values` has the attributes that `may_be_class`, by the row of their box. The layout may choose one."""
    if not len(labels.boxes):
        return
    source = labels.sources[labels.images[0]]
    if part.columns and (chosen := part.columns.label):
        by_row = values.get(chosen, {})
        if any(by_row.get(row) in (None, "") for row in range(len(labels.boxes))):
            raise DataError(
                f"{source}: not every object has the attribute {chosen}, which the layout gives as its class"
            )
        labels.classes = {}
        labels.categories = {}
        labels.is_ordered = False
        labels.labels = np.array([labels.add_class(str(by_row[row])) for row in range(len(labels.boxes))], np.int32)
        account.field("attribute", chosen, "the class", used=True)
        return
    for name, by_row in values.items():
        pairs = {(labels.labels[row], str(value)) for row, value in by_row.items() if value not in (None, "")}
        if len(pairs) > len({label for label, _ in pairs}):
            account.doubt(
                f"{source}: the attribute {name} tells objects of one class apart, and is not used",
                f"to use it as the class state `columns: {{class: {name}}}`, and else just name the labels",
            )
