"""What is known to differ from eager PyTorch. A gap that closes fails its op's test, so that it is taken off."""

from typing import NamedTuple


class Gap(NamedTuple):
    #: Matched against the start of each fault: "<dtype> <value or gradient> on <backend>, <sample>: <what is wrong>".
    pattern: str
    reason: str


GAPS = {
    "bincount": Gap(
        r"int\d+ value on replay, .*minlength: [1-9].*: raises .*Error.*out of range",
        "As on an IPU, minlength is the result's length, so a larger value is an error.",
    ),
    "masked.prod": Gap(
        r"\w+ gradient on \w+, sample \d+, not finite .*, not nan",
        "Eager divides the product by each factor, which gives NaN if one is infinite. A trace multiplies the others.",
    ),
    "nn.functional.hardsigmoid": Gap(
        "float64 gradient on native", "Eager's slope in float64 is a sixth that was rounded to float32."
    ),
    "nn.functional.one_hot": Gap(
        r"int64 value on replay, .*num_classes: -1.*: raises Error\('OneHot num classes must be specified",
        "As on an IPU, the number of classes must be given.",
    ),
    "std_mean": Gap(
        r"\w+ \w+ on native, sample \d+, not finite .*inf, not nan",
        "A mean over an infinity is that infinity. Eager's running mean turns it to NaN, unless it comes last.",
    ),
}
