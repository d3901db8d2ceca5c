"""The codecs that an experiment can name, for updates and for the model."""

from __future__ import annotations

from fedplat.compression.base import Codec
from fedplat.compression.deft import Deft
from fedplat.compression.micro import ExDyna, Micro
from fedplat.compression.nested import NestedDithered
from fedplat.compression.quantised import Bf16, Dithered, Fp16, Qsgd, Sign
from fedplat.compression.rounded import Rounded
from fedplat.compression.sparsifiers import Changes, RandK, Sage, TopK
from fedplat.compression.wire_codec import Dense
from fedplat.core.settings import Slot

#: The first kind of each is the default. A codec that can compress the model's steps too is listed in both.
CODECS: Slot[Codec] = Slot(
    "strategy.codec",
    Dense,
    Fp16,
    Bf16,
    TopK,
    RandK,
    Qsgd,
    Sign,
    Dithered,
    NestedDithered,
    Sage,
    Deft,
    Micro,
    ExDyna,
    base=Codec,
)
DOWNLINKS: Slot[Codec] = Slot("strategy.downlink", Dense, Rounded, Changes, TopK, Qsgd, Sign, Dithered, base=Codec)
