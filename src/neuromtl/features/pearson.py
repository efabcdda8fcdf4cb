"""``features=pearson``: every edge, untransformed."""

from typing import ClassVar

from neuromtl.features.base import Features


class Pearson(Features):
    name: ClassVar[str] = "pearson"
