"""The program behind `Local`: it fetches one model, loads it, and generates replies one at a time.

It is run by path and imports nothing from subflows. Both ways, a message is one line of JSON:

    in     {"messages", "grammars", "max_tokens", "thinking"}, or null to stop the reply in progress
    out    at the start: "progress"*, then "ready" or "error"
           per request: ("text" | "reasoning")*, then "done" or "error"; each as [kind, value]
"""

from __future__ import annotations

import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Send = Callable[[str, Any], None]
Requests = queue.SimpleQueue[tuple[dict[str, Any], threading.Event, threading.Event]]

SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
WEIGHTS = ["model*.safetensors"]
PROGRESS_SECONDS = 2
STOP_SECONDS = 1


class Unusable(Exception):
    """The model can't be had. The message is one sentence, with the fix."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def missing_settings(folder: Path) -> str | None:
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / name).is_file():
            return name
    inline = b'"chat_template"' in (folder / "tokenizer_config.json").read_bytes()
    return None if inline or (folder / "chat_template.jinja").is_file() else "chat template"


def missing_weights(folder: Path) -> str | None:
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        shards: list[str] = sorted(json.loads(index.read_bytes())["weight_map"].values())
        return next((shard for shard in shards if not (folder / shard).is_file()), None)
    return None if any(folder.glob("*.safetensors")) else "safetensors weights"


def require(source: str, missing: str | None) -> None:
    if missing:
        raise Unusable(f"{source!r} has no {missing}; name an instruction-tuned model in safetensors format.")


def progress_bar(name: str, send: Send) -> Any:
    """A tqdm class that reports in whole lines, which read well in a log and beside the host's own display."""
    from huggingface_hub.utils.tqdm import tqdm

    due = 0.0

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts_bytes = options.get("unit") == "B"
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal due
            self.n += n or 0
            if self.counts_bytes and self.total and time.monotonic() >= due:
                due = time.monotonic() + PROGRESS_SECONDS
                send("progress", f"Downloading {name}: {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")

    return Bar


def download(name: str, send: Send) -> Path:
    from huggingface_hub import errors, snapshot_download

    def snapshot(patterns: list[str], **options: Any) -> Path:
        return Path(snapshot_download(name, allow_patterns=patterns, **options))

    try:
        cached = snapshot(SETTINGS + WEIGHTS, local_files_only=True)
        if not (missing_settings(cached) or missing_weights(cached)):
            return cached
    except errors.HFValidationError:
        raise Unusable(f"{name!r} is neither a folder nor a hub name like 'owner/model'; check the path.") from None
    except OSError:
        pass

    try:
        # The small files come first, so that a model which can't chat is refused before its weights are fetched.
        require(name, missing_settings(snapshot(SETTINGS)))
        folder = snapshot(WEIGHTS, tqdm_class=progress_bar(name, send))
    except Unusable:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            raise Unusable(
                f"{name!r} is neither a folder nor a model that Hugging Face lets you download "
                f"(HTTP {cause.response.status_code}); check the name, or set HF_TOKEN if it is gated or private."
            ) from None
        raise Unusable(
            f"could not download {name!r} ({first_line(cause)}); "
            "check the network and the free disk space, or use 'local:<folder>' with a copy of the model."
        ) from None
    send("progress", f"Downloaded {name} to {folder}")
    return folder


def limit_threads() -> None:
    """The engine's threads wait for each other by spinning, so one that loses its core stalls the rest.

    On two cores a second thread gains little, and is several times slower as soon as anything else runs.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores <= 2:
        os.environ.setdefault("CANDLE_NUM_THREADS", os.environ.setdefault("RAYON_NUM_THREADS", "1"))


def load(source: str, send: Send) -> Any:
    limit_threads()
    import mistralrs

    folder = Path(source).expanduser()
    if not folder.is_dir():
        folder = download(source, send)
    require(source, missing_settings(folder) or missing_weights(folder))
    which: Any = mistralrs.Which.Plain(model_id=str(folder.resolve()))
    # A cached prefix can hold hundreds of megabytes; a few cover a repair turn and a shared system prompt.
    return mistralrs.Runner(which, token_source="none", prefix_cache_n=4)


def chunks(runner: Any, request: dict[str, Any]) -> Iterator[Any]:
    """The reply's chunks, under the first of the request's grammars that the engine accepts."""
    import mistralrs

    sampling = request.get("sampling", {})

    def attempt(grammar: str | None) -> Any:
        return runner.send_chat_completion_request(
            mistralrs.ChatCompletionRequest(
                messages=request["messages"],
                model="default",
                max_tokens=request["max_tokens"],
                temperature=sampling.get("temperature", 0),
                top_p=sampling.get("top_p"),
                top_k=sampling.get("top_k"),
                stop_seqs=sampling.get("stop"),
                stream=True,
                enable_thinking=request["thinking"],
                grammar=grammar,
                grammar_type=grammar and "json_schema",
            )
        )

    *preferred, last = request["grammars"] or [None]
    for grammar in preferred:
        try:
            yield from attempt(grammar)
            return
        except ValueError as error:
            if not str(error).startswith("Invalid grammar"):
                raise
    yield from attempt(last)


def generate(runner: Any, request: dict[str, Any], stop: threading.Event, send: Send) -> tuple[str, Any]:
    """Stream one reply, and return the message that ends it."""
    try:
        for chunk in chunks(runner, request):
            choice = chunk.choices[0]
            if choice.delta.reasoning_content:
                send("reasoning", choice.delta.reasoning_content)
            if choice.delta.content:
                send("text", choice.delta.content)
            if choice.finish_reason in ("stop", "length"):
                return "done", [choice.finish_reason, chunk.usage.prompt_tokens, chunk.usage.completion_tokens]
            if stop.is_set():
                break  # The engine drops a sequence once nothing holds its stream.
    except Exception as error:
        if "sequence length is greater" in str(error):
            return "error", (
                f"the prompt is longer than the model's context of {runner.max_sequence_length()} tokens; "
                "shorten it, or split it among several agents"
            )
        return "error", first_line(error)
    return "error", "the reply ended early"


def listen(requests: Requests) -> None:
    """Read the host's messages, and end the process when the host goes away."""
    stop, ended = threading.Event(), threading.Event()
    try:
        for line in sys.stdin.buffer:
            if request := json.loads(line):
                stop, ended = threading.Event(), threading.Event()
                requests.put((request, stop, ended))
            else:
                stop.set()
                if not ended.wait(STOP_SECONDS):
                    break  # Nothing else interrupts the engine while it reads a long prompt.
    finally:
        os._exit(0)


def main(source: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal's Ctrl-C comes here too, but the host decides.
    pipe = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)  # The engine logs to stdout.
    sending = threading.Lock()

    def send(kind: str, value: Any) -> None:
        with sending:
            print(json.dumps([kind, value]), file=pipe, flush=True)

    requests: Requests = queue.SimpleQueue()
    threading.Thread(target=listen, args=(requests,)).start()
    try:
        runner = load(source, send)
    except Unusable as error:
        send("error", str(error))
    except ImportError as error:
        send("error", f"the embedded model can't start ({first_line(error)}). Install the extra `local` again.")
    except BaseException as error:  # A Rust panic is no Exception.
        send("error", f"could not load {source!r} ({first_line(error)}); fetch it again, or name another model.")
    else:
        send("ready", None)
        while True:
            request, stop, ended = requests.get()
            ending = generate(runner, request, stop, send)
            ended.set()
            send(*ending)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except BaseException as error:
        print(first_line(error), file=sys.stderr, flush=True)
    os._exit(1)  # A normal exit would wait for the thread that reads stdin.
