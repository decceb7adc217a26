"""Moving the rows of format 1 into the tables of format 2. It all happens in the migration's one transaction."""

from __future__ import annotations

from collections.abc import Callable

from subflows.core.details import AgentDetails
from subflows.core.errors import StoreError
from subflows.core.rows import JobRow
from subflows.store.database import Transaction
from subflows.store.format import codec
from subflows.store.format.job_rows import COLUMNS, JobWriter, ids_of
from subflows.store.format.tables import write_events, write_jobs
from subflows.store.rows import id_of

_ROWS_AT_ONCE = 100


def refuse_live_runs(db: Transaction, is_alive: Callable[[str], bool]) -> None:
    for number, driver in db.execute("SELECT number, driver FROM runs WHERE driver IS NOT NULL").fetchall():
        if is_alive(driver):
            raise StoreError(
                f"the store must be upgraded to a new format, but an older version of subflows is running "
                f"{id_of(number)} in it. Let that run end or stop its process, and try again. The store is unchanged."
            )


def move_rows(db: Transaction, is_alive: Callable[[str], bool]) -> None:
    for number, attempt, data in db.execute("SELECT number, attempt, data FROM runs").fetchall():
        first, last_rank = _move_jobs(db, number, attempt)
        summary = codec.loads(data) | {"first": first, "rank": last_rank}
        db.execute("UPDATE runs SET data = ? WHERE number = ?", (codec.dumps(summary), number))
        _move_events(db, number)


def _move_jobs(db: Transaction, run: int, latest: int) -> tuple[int, int]:
    """Gives the serial of the latest attempt's first job, and the highest rank."""
    writer, (lowest, _) = JobWriter(run, ""), ids_of(run)
    earlier = last_rank = 0
    sql = "SELECT attempt, max(position) FROM old_jobs WHERE run = ? GROUP BY attempt ORDER BY attempt"
    for attempt, last_position in db.execute(sql, (run,)).fetchall():
        for start in range(0, last_position + 1, _ROWS_AT_ONCE):
            for row in _old_rows(db, run, attempt, start):
                if attempt == latest:
                    writer.add(lowest + earlier + row.position, row, None)
                else:
                    writer.add(lowest + earlier, row, None)
                    earlier += 1
                last_rank = max(last_rank, row.rank)
            columns = writer.take()
            columns.jobs = [row[:-1] for row in columns.jobs]  # format 2 has no marks
            write_jobs(db, [(run, columns)], COLUMNS[:-1])
    return earlier, last_rank


def _old_rows(db: Transaction, run: int, attempt: int, start: int) -> list[JobRow]:
    sql = (
        "SELECT path, request, position, kind, status, data, messages FROM old_jobs "
        "WHERE run = ? AND attempt = ? AND position >= ? AND position < ? ORDER BY position"
    )
    rows = []
    for columns in db.execute(sql, (run, attempt, start, start + _ROWS_AT_ONCE)).fetchall():
        path, fingerprint, position, kind, status, data, messages = columns
        row = codec.job_from(codec.loads(data), path, fingerprint, attempt, position, kind, status)
        if messages is not None:
            agent = AgentDetails.of(row)
            agent.messages = conversation = codec.loads(messages)
            said = [message["content"] for message in conversation if message["role"] == "assistant"]
            agent.text = next(filter(None, reversed(said)), "") if said else None
            agent.has_effects = any("tool_calls" in each for each in conversation)  # format 1 does not say
        rows.append(row)
    return rows


def _move_events(db: Transaction, run: int) -> None:
    sql = "SELECT upto, data FROM old_events WHERE run = ? AND upto > ? ORDER BY upto LIMIT 20"
    after = 0
    while commits := db.execute(sql, (run, after)).fetchall():
        write_events(db, [(run, codec.pack_events(upto, codec.loads(data))) for upto, data in commits])
        after = commits[-1][0]
