"""docs/popart-options.md is generated: run this file to write it."""

from pathlib import Path

from abele.sdk.popart_options import PATTERNS, SESSION_OPTIONS

PAGE = Path(__file__).parents[2] / "docs" / "popart-options.md"
TEXT = f"""# PopART options

Every field of `popart.SessionOptions`, and every pattern, has one of three fates. An unknown name is an error that
offers the nearest known one. PopTorch's `Options._Popart.set` reads the same rows.

| Fate | Meaning |
|---|---|
| honoured | It works as in the SDK, or as its note says. |
| inert | It tuned an IPU's memory or scheduling. It is accepted and changes no result. |
| refused | Abele cannot reproduce its effect, so only the default is accepted. |

`python tests/popart_api/test_popart_docs.py` writes this page from `abele.sdk.popart_options`.

## Session options

A name with a dot is a field of a group of settings, such as `options.executionPhaseSettings.phases`.

{SESSION_OPTIONS.markdown()}
## Patterns

PopART's patterns rewrite a graph without changing what it computes. `popart.Patterns` keeps the switches, and Abele
optimises in its own way whatever they say.

{PATTERNS.markdown()}"""


def test_the_page_of_options_is_current():
    assert PAGE.read_text(encoding="utf-8") == TEXT, f"Run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(TEXT, encoding="utf-8")
