"""Summarise each file of a folder, then the whole. Run: subflows run examples/digest.py docs/recipes"""

import re
from pathlib import Path

import anyio
import chardet
import pydantic

import subflows

MAX_FILES, MAX_CHARS = 50, 1000  # Sized for the embedded model; a hosted one can read far more.
SYSTEM = "Provide a concise, objective summary of the input text in one short sentence."


class Note(pydantic.BaseModel):
    summary: str = pydantic.Field(min_length=1, max_length=200)
    topic: str = pydantic.Field(max_length=40)  # Last, so that the model draws it from its summary.

    def __str__(self) -> str:  # max_length may stop a small model in mid-sentence, so end at the last whole one.
        text = " ".join(self.summary.split()) + " "
        return text[: text.rfind(". ") + 1] or text.strip() + "..."


def read(path: Path) -> tuple[str, str]:  # Its first prose (code makes a small model ramble), and what was left out.
    try:
        with path.open("rb") as file:
            data = file.read(16 * MAX_CHARS)
    except OSError as error:
        return "", f"skipped: {error.strerror}"
    guess = chardet.detect(data, prefer_superset=True, exclude_encodings=["utf-7"])
    encoding = (guess["confidence"] >= 0.05 and guess["encoding"]) or "utf-8"  # A weaker guess may garble it.
    if re.search("[\0\ufffd]", text := data.decode(encoding, "replace").replace("\r\n", "\n")[: MAX_CHARS + 1]):
        return "", "skipped: binary" if "\0" in text else "skipped: not UTF-8"
    start = re.sub(r"(?ms)^```.*?(^```|\Z)|^\|.*?$", "", text[:MAX_CHARS]).strip() or text[:MAX_CHARS].strip()
    return start, "skipped: empty" if not start else f"first {MAX_CHARS} characters" if text[MAX_CHARS:] else ""


def scan(root: Path) -> dict[str, tuple[str, str]]:
    found = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    names = sorted(name for name in found if "/." not in f"/{name}")  # Nothing hidden, such as .git or .env.
    rest = {f"{len(names) - MAX_FILES} more files": ("", "skipped: over MAX_FILES")} if names[MAX_FILES:] else {}
    return {name: read(root / name) for name in names[:MAX_FILES]} | rest


async def main(ctx: subflows.Context, folder: str) -> str:
    files = await anyio.to_thread.run_sync(scan, Path(folder))
    jobs = {name: ctx.agent(f"read/{name}", text, Note, system=SYSTEM) for name, (text, _) in files.items() if text}
    if not jobs:
        raise subflows.UsageError(f"found no text files under {folder!r}. Name a folder that has some, such as docs.")
    results = {name: await job for name, job in jobs.items()}
    notes = [r.unwrap() for r in results.values() if r.ok] or [results[min(results)].unwrap()]  # All failed: raise.
    ask = f"This folder has {len(notes)} documents. Together they cover these topics: "
    overview = await ctx.agent("overview", ask + ", ".join(note.topic for note in notes) + ".", Note, system=SYSTEM)
    lines = [f"# Digest of {folder}", "", str(overview.output or f"No overview: {overview.error}"), ""]
    for name, (_, remark) in files.items():
        said = f": {r.output or f'failed: {r.error}'}" if (r := results.get(name)) else ""
        lines.append(f"- {name} ({remark}){said}" if remark else f"- {name}{said}")
    return "\n".join(lines)
