"""Pick the key sentence from the opening of each text file in a folder.
Run: subflows run examples/digest.py docs/recipes"""

import re
from pathlib import Path

import subflows

SUFFIXES = {".md", ".rst", ".txt"}
OPENING = 6  # sentences; a hosted model can read far more than the embedded one


def text_files(folder: Path) -> list[Path]:
    files = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in SUFFIXES]
    return [path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def opening_of(path: Path) -> list[str]:
    _, read_file, *_ = subflows.file_tools(path.parent)  # it reads any encoding, and no secret file
    text = read_file(path.name)
    text = re.sub(r"(?ms)^```.*?(^```|\Z)|^[#|].*?$", "", text)  # without code, headings and tables
    text = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text)  # a link's words without its address
    pieces = [" ".join(piece.split()) for piece in re.split(r"(?<=[.!?])\s+|\n\s*\n", text)]
    return [piece for piece in pieces if piece.endswith((".", "!", "?"))][:OPENING]


async def key_sentence(ctx: subflows.Context, path: Path) -> str:
    sentences = (await ctx.step("read", opening_of, path, once=False)).unwrap()
    if not sentences:
        raise ValueError("it has no whole sentence")
    prompt = "Quote the main sentence of this text.\n\n" + " ".join(sentences)
    schema = {"enum": sentences}  # the model can give nothing but one of these
    return str((await ctx.agent("pick", prompt, schema)).unwrap())


async def main(ctx: subflows.Context, folder: str) -> str:
    files = text_files(Path(folder))
    if not files:
        raise subflows.UsageError(f"found no .md, .rst or .txt file in {folder!r}. Name a folder that has some.")
    lines = []
    async for path, result in ctx.map("files", key_sentence, files, key=lambda path: path.as_posix(), ordered=True):
        if result.ok:
            lines.append(f"{path}: {result.output}")
        else:
            lines.append(f"{path} failed: {result.error}")
    return "\n".join(lines)
