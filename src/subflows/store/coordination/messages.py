"""The table `messages`: what was sent to a run's agents, and whom each message reached. All of it blocks.

The run's driver decides whom a message reaches. While the run has none, the sender decides from the stored rows.
"""

from __future__ import annotations

from subflows.core.errors import UsageError
from subflows.core.jobs import messages
from subflows.core.jobs.messages import Addressee, SentMessage
from subflows.core.jobs.paths import fits
from subflows.store.database import Transaction, chunks, marks, repeated
from subflows.store.format.codec import dumps, loads, may_be_changed
from subflows.store.format.job_rows import JOINED, PATH, ids_of, latest_ids, read_jobs
from subflows.store.format.lineages import sources_of
from subflows.store.format.tables import Tables
from subflows.store.rows import ENDED, RunRow, id_of, number_of

Outcome = list[str] | str
"""The paths that a message has reached, or why it was refused."""

_IS_UNSETTLED = "jobs.status IN ('queued', 'running')"


class StoredMessages:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._database = tables.database

    @repeated
    def post(self, owner: str | None, id: str, message: SentMessage) -> SentMessage:
        """Gives the message with its number."""
        run = number_of(id)
        with self._database.write(run) as db:
            row = self._tables.find(db, owner, run)
            if row.status in ENDED:
                raise messages.has_ended(id, row.status)
            sql = "INSERT INTO messages (run, data) VALUES (?, ?) RETURNING number"
            ((number,),) = db.execute(sql, (run, dumps(message[1:]))).fetchall()
            db.execute("UPDATE runs SET signals = signals + 1 WHERE number = ?", (run,))
        return message._replace(number=number)

    @repeated
    def outcome(self, owner: str | None, id: str, message: SentMessage) -> Outcome | None:
        """`None` while the run's driver has not decided."""
        run = number_of(id)
        with self._database.write(run) as db:
            row = self._tables.find(db, owner, run)
            (stored,) = db.execute("SELECT outcome FROM messages WHERE number = ?", (message.number,)).fetchone()
            if stored is not None:
                return loads(stored)  # type: ignore[no-any-return]
            if row.has_driver:
                return None
            outcome = _decide(db, row, message)
            db.execute("UPDATE messages SET outcome = ? WHERE number = ?", (dumps(outcome), message.number))
            return outcome

    def of_run(self, number: int, *, only_undecided: bool) -> list[tuple[SentMessage, Outcome | None]]:
        """For its driver, oldest first."""
        return self._tables.messages(number, only_undecided=only_undecided)


def _decide(db: Transaction, run: RunRow, message: SentMessage) -> Outcome:
    id, (lowest, highest) = id_of(run.number), ids_of(run.number)
    if run.status in ENDED:
        return str(messages.has_ended(id, run.status))
    if message.cancels:
        return f"no process is driving {id}, so none of its jobs is at work. Resume it first, or cancel the run."
    first, rows = lowest + run.summary.first_serial, []
    ids = [id for id in latest_ids(db, run.number, sources_of(db, run.number), [message.pattern]) if id >= first]
    if not ids and messages.is_glob(message.pattern):
        sql = f"SELECT jobs.id, {PATH} FROM {JOINED} WHERE jobs.id BETWEEN ? AND ? AND {_IS_UNSETTLED}"
        unsettled = db.execute(sql, (first, highest)).fetchall()
        ids = [id for id, path in unsettled if may_be_changed(path) or fits(path, message.pattern)]
    for some in chunks(ids):
        rows += read_jobs(db, f"jobs.id IN ({marks(len(some))})", some)
    fitting = [Addressee.of_row(row) for row in rows if fits(row.path, message.pattern)]
    try:
        return messages.choose(id, message, fitting)
    except UsageError as refusal:
        return str(refusal)
