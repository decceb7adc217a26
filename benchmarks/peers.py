"""Other frameworks doing the same fan-out. They are installed in, and run from, an environment of their own."""

import asyncio
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import pydantic

HOME = Path(__file__).parent / ".peers"
PACKAGES = ["langgraph", "langgraph-checkpoint-sqlite"]
ANSWER = '{"component":"export","symptom":"drops the last row"}'


class Finding(pydantic.BaseModel):
    component: str
    symptom: str


def seconds(peer: str, count: int) -> float:
    """The peer's time for `count` jobs, after a warm-up and without its imports."""
    python, ready = HOME / "bin" / "python", HOME / "installed"
    if not ready.exists() or ready.read_text().split() != PACKAGES:
        venv.create(HOME, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES], check=True)
        ready.write_text("\n".join(PACKAGES))
    return float(subprocess.run([python, __file__, peer, str(count)], check=True, stdout=subprocess.PIPE).stdout)


async def langgraph_sqlite(count: int, folder: str) -> None:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.func import entrypoint, task

    @task
    async def read(prompt: str) -> dict[str, str]:
        return Finding.model_validate_json(ANSWER).model_dump()

    async with AsyncSqliteSaver.from_conn_string(f"{folder}/runs.db") as saver:

        @entrypoint(checkpointer=saver)
        async def fan_out(count: int) -> int:
            return len(await asyncio.gather(*(read(f"What is broken? {i}") for i in range(count))))

        assert await fan_out.ainvoke(count, {"configurable": {"thread_id": "1"}, "max_concurrency": 16}) == count


PEERS = {"langgraph-sqlite": langgraph_sqlite}

if __name__ == "__main__":
    for jobs in (10, int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as scratch:
            began = time.perf_counter()
            asyncio.run(PEERS[sys.argv[1]](jobs, scratch))
            took = time.perf_counter() - began
    print(took)
