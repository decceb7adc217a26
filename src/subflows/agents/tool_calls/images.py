"""The images in a tool's result. Each becomes an artifact of its job, and is stored, reused and pruned as one."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

import anyio

from subflows.agents.store_reads import held_content, read_content
from subflows.core.errors import LimitError, UsageError
from subflows.core.jobs.artifacts import keep
from subflows.core.jobs.tree import Job
from subflows.tools.outputs import IMAGE_TYPES, as_data, image_type

Reference = dict[str, Any]

_BYTES = (bytes, bytearray, memoryview)
_REFERENCE_KEYS = {"artifact", "media_type", "size", "sha256"}
_UNTYPED = "application/octet-stream"
_DIGITS_IN_NAME = 12


class ToolImages:
    """Those of one call. If the result is refused, none is kept."""

    def __init__(self, job: Job, tool_name: str) -> None:
        self._job = job
        self._tool_name = tool_name
        self._new: dict[str, bytes] = {}  # by name
        self.attachments: list[Reference] = []

    def for_workflow(self, value: Any) -> Any:
        """The value with an artifact's reference in place of each image."""
        value = _with_images_replaced(value, lambda content: _as_artifact(self._add_new(content)))
        self._keep()
        return value

    async def for_model(self, value: Any) -> str:
        """The result's text, which names each image in its place."""
        if isinstance(value, str):
            return value
        value = _with_images_replaced(value, lambda content: f"[Image: {self._add_new(content)['name']}]")
        items = value if isinstance(value, list | tuple) else [value]
        for item in filter(_may_refer_to_image, items):
            await self._add_artifact(item)
        text = "\n".join(map(as_data, items)) if self.attachments else as_data(value)
        self._keep()
        return text

    def _add_new(self, content: bytes) -> Reference:
        """It is named after its content, so that an unchanged result is the same in every run."""
        media_type, sha256 = str(image_type(content)), hashlib.sha256(content).hexdigest()
        name = f"{self._tool_name}-{sha256[:_DIGITS_IN_NAME]}.{media_type.removeprefix('image/')}"
        self._new[name] = content
        return self._add({"name": name, "media_type": media_type, "size": len(content), "sha256": sha256})

    async def _add_artifact(self, item: Reference) -> None:
        from subflows.agents.attachments.attachments import allowed_artifact

        assert self._job.parent is not None
        name, sha256 = allowed_artifact(self._job.parent, item)
        with anyio.CancelScope(shield=True):  # the tool has had its effect
            content = await read_content(self._job.run, sha256)
        if content is None:
            raise UsageError(f"the tool ran, but its result has the artifact {name!r:.200}, which is not kept.")
        if media_type := image_type(content):
            self._add({"name": name, "media_type": media_type, "size": len(content), "sha256": sha256})

    def _add(self, attachment: Reference) -> Reference:
        from subflows.agents.attachments.attachments import MAX_COUNT
        from subflows.agents.attachments.parts import MAX_BYTES

        if attachment not in self.attachments:
            self.attachments.append(attachment)
        if len(self.attachments) > MAX_COUNT or sum(each["size"] for each in self.attachments) > MAX_BYTES:
            raise LimitError(
                f"the tool ran, but its result has over {MAX_COUNT} images or {MAX_BYTES // 2**20} MB of them. "
                "Ask it for fewer or smaller ones."
            )
        return attachment

    def _keep(self) -> None:
        for name, content in self._new.items():
            keep(self._job.run.root, name, content, image_type(content))


def take_over(job: Job, attachments: Iterable[Reference]) -> None:
    """Tie to this job the images that its tools gave in another run, which may be pruned first."""
    run = job.run
    for attachment in attachments:
        sha256 = attachment["sha256"]
        if f"-{sha256[:_DIGITS_IN_NAME]}." in attachment["name"]:  # any other belongs to whoever made it
            content = None if run.journal else held_content(run, sha256)
            run.artifacts.add(_as_artifact(attachment), content, [job.path])


def _as_artifact(attachment: Reference) -> Reference:
    return {"artifact": attachment["name"], **{key: attachment[key] for key in ("media_type", "size", "sha256")}}


def _may_refer_to_image(item: object) -> bool:
    return isinstance(item, dict) and item.keys() == _REFERENCE_KEYS and item["media_type"] in (*IMAGE_TYPES, _UNTYPED)


def _with_images_replaced(value: Any, replace: Callable[[bytes], Any]) -> Any:
    """Whatever holds no image stays the object that it was."""

    def walk(part: Any) -> Any:
        if isinstance(part, _BYTES) and image_type(bytes(part)):
            return replace(bytes(part))
        if isinstance(part, list | tuple):
            items = list(map(walk, part))
            return part if all(map(operator.is_, items, part)) else items
        if isinstance(part, dict):
            members = {key: walk(member) for key, member in part.items()}
            return part if all(map(operator.is_, members.values(), part.values())) else members
        return part

    try:
        return walk(value)
    except RecursionError:  # which writing it as JSON reports
        return value
