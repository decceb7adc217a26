"""The store's format. Version N is the first N entries; never edit one that has been released, only add another.

Columns are what queries filter on. All else is JSON in `data`, where a new field needs no migration.
"""

MIGRATIONS: list[list[str]] = [
    [
        """CREATE TABLE runs (
            number {serial},
            owner TEXT NOT NULL,
            status TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            driver TEXT,
            signals INTEGER NOT NULL DEFAULT 0,
            cancel INTEGER NOT NULL DEFAULT 0,
            updated DOUBLE PRECISION NOT NULL,
            data TEXT NOT NULL
        )""",
        "CREATE INDEX runs_by_owner ON runs (owner, number)",
        "CREATE INDEX runs_by_status ON runs (owner, status, number)",
        "CREATE INDEX runs_by_driver ON runs (driver) WHERE driver IS NOT NULL",
        # Apart from `runs`, whose rows are rewritten at every commit and listed by the thousand.
        "CREATE TABLE definitions (run BIGINT PRIMARY KEY, data TEXT NOT NULL, result TEXT)",
        """CREATE TABLE jobs (
            run BIGINT NOT NULL,
            path TEXT NOT NULL,
            request TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            position INTEGER NOT NULL,
            kind TEXT NOT NULL,
            status TEXT NOT NULL,
            data TEXT NOT NULL,
            messages TEXT,
            PRIMARY KEY (run, path, request)
        )""",
        "CREATE INDEX jobs_in_order ON jobs (run, attempt, position)",
        "CREATE INDEX open_questions ON jobs (run) WHERE kind = 'ask' AND status = 'running'",
        # One row holds all the events of one commit; `upto` counts the run's events up to its last.
        "CREATE TABLE events (run BIGINT NOT NULL, upto BIGINT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (run, upto))",
        "CREATE TABLE races (run BIGINT NOT NULL, race TEXT NOT NULL, winner TEXT NOT NULL, PRIMARY KEY (run, race))",
        # Apart from `jobs`, which only the run's driver writes.
        """CREATE TABLE answers (
            run BIGINT NOT NULL, path TEXT NOT NULL, request TEXT NOT NULL, value TEXT NOT NULL,
            PRIMARY KEY (run, path, request)
        )""",
        """CREATE TABLE artifacts (
            run BIGINT NOT NULL, name TEXT NOT NULL, sha256 TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (run, name)
        )""",
        "CREATE INDEX artifacts_by_content ON artifacts (sha256)",
        "CREATE TABLE blobs (sha256 TEXT PRIMARY KEY, content {bytes} NOT NULL)",
        # Parked runs of a cluster that have been answered or cancelled, until a worker has told Temporal.
        "CREATE TABLE wakes (number {serial}, queue TEXT NOT NULL, ticket TEXT NOT NULL)",
    ],
]
