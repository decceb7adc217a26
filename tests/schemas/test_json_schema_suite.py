"""The JSON Schema Test Suite for draft 2020-12, where a copy lies beside the repository."""

import json
from pathlib import Path

import pytest

import subflows
from subflows.testing import FakeModel

SUITE = Path(__file__).parents[3] / "shared" / "cases" / "json-schema"

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not SUITE.is_dir(), reason=f"no JSON Schema suite at {SUITE}")]


def is_enforced_format(schema, test):
    if "only an annotation" not in test["description"] or "format" not in schema:
        return False
    return schema["format"] not in ("regex", "json-pointer", "relative-json-pointer", "uri-template")


@pytest.mark.parametrize("file", sorted(SUITE.glob("*.json")), ids=lambda file: file.stem)
async def test_valid_data_comes_back_unchanged_and_invalid_data_fails(file):
    async def main(ctx):
        for number, group in enumerate(json.loads(file.read_text(encoding="utf-8"))):
            if "\\p{" in json.dumps(group["schema"]):
                with pytest.raises(subflows.UsageError, match="bad pattern"):
                    ctx.agent("refused", "null", group["schema"])
                continue
            for index, test in enumerate(group["tests"]):
                text = json.dumps(test["data"])
                result = await ctx.agent(f"{number}-{index}", text, group["schema"])
                outcome = json.dumps(result.output) if result.ok else result.error_kind
                is_valid = test["valid"] and not is_enforced_format(group["schema"], test)
                assert outcome == (text if is_valid else "output"), (group["description"], test, result.error)

    echo = FakeModel(lambda request: request.prompt)
    await subflows.run(main, model=echo, limits=subflows.Limits(output_retries=0))
    assert echo.requests
