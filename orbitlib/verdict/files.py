"""The input files in which a run differs from the one before."""

from __future__ import annotations

from dataclasses import dataclass, replace

from orbitlib.store.layout import Run
from orbitlib.verdict.run_tables import Row, RunTables

SCANNED_VALUES = 250_000_000
"""The most coordinates of a cloud that are read in full."""
CHANGES = ("added", "removed", "rejected", "replaced", "relabelled", "renamed")
_PAIRINGS = (
    ("relabelled", "path, content"),
    ("renamed", "content, label"),
    ("relabelled", "content"),
    ("replaced", "path"),
)
"""What an old file and a new one must share to count as the same file, the surest first."""


@dataclass(frozen=True)
class ChangedFile:
    change: str
    path: str
    label: str | None
    old_path: str
    old_label: str | None


@dataclass(frozen=True)
class ChangedFiles:
    """`counts` by change, or None if the store cannot tell; some `files` of each change; and by
    label, how many files of that class changed."""

    counts: dict[str, int] | None
    files: tuple[ChangedFile, ...]
    labels: dict[str | None, int]


@dataclass(frozen=True)
class ChangedRejects:
    """How many rejects are `new` and how many `gone`; and the first new ones, `listed` with their
    `source`, `row` and `reason`."""

    new: int = 0
    gone: int = 0
    listed: tuple[Row, ...] = ()


def changed_rejects(tables: RunTables, before: Run | None, limit: int) -> ChangedRejects:
    """Without a run `before`, all are new."""
    rejects = "SELECT DISTINCT source, row, reason FROM rejects"
    old = tables.of(before or tables.run).use("rejects")
    old.create("old_rejects", f"{rejects} WHERE {before is not None}")
    tables.use("rejects").create("new_rejects", f"{rejects} EXCEPT FROM old_rejects")
    counts = tables.row(
        f"""
        SELECT (SELECT count(*) FROM new_rejects) AS new,
               (SELECT count(*) FROM (FROM old_rejects EXCEPT {rejects})) AS gone
        """
    )
    listed = tables.rows("FROM new_rejects ORDER BY ALL LIMIT $n", n=limit)
    return ChangedRejects(**counts, listed=tuple(listed))


def changed_images(tables: RunTables, before: Run, limit: int) -> ChangedFiles:
    files = "SELECT path, label, coalesce(sha256, path) AS content FROM lyapunov"
    tables.of(before).use("lyapunov").create("old_files", files)
    tables.use("lyapunov").create("new_files", files)
    return _changes(tables, limit)


def changed_clouds(tables: RunTables, before: Run, limit: int) -> ChangedFiles:
    """The changed files of a cloud, found by comparing the two runs' stored points.

    Without coordinates, a file counts as replaced only if it has another number of points.
    """
    if before.fingerprint and before.fingerprint == tables.run.fingerprint:
        return ChangedFiles({}, (), {})
    runs = {"old_files": before, "new_files": tables.run}
    first = "SELECT len(coordinates) AS width FROM points LIMIT 1"
    widths = [tables.of(run).use("points").rows(first) for run in runs.values()]
    if not all(widths):
        return ChangedFiles(None, (), {})
    old, new = (rows[0]["width"] for rows in widths)
    is_read = old and old == new and new * (tables.run.rows or 0) <= SCANNED_VALUES
    content = "sum(hash(row, coordinates))" if is_read else "source"
    files = f"""
        SELECT source AS path, sum(hash(row, label))::TEXT AS label,
               count(*) || ' ' || {content} AS content
        FROM points GROUP BY source
    """
    for name, run in runs.items():
        tables.of(run).use("points").create(name, files)
    found = _changes(tables, limit)
    # Here a file's label is only a hash of all its points' labels.
    unlabelled = tuple(replace(file, label=None, old_label=None) for file in found.files)
    return ChangedFiles(found.counts if is_read else found.counts or None, unlabelled, {})


def _changes(tables: RunTables, limit: int) -> ChangedFiles:
    """The differences between the tables `old_files` and `new_files`."""
    execute = tables.use("rejects").connection.execute
    execute(
        """
        CREATE OR REPLACE TEMP TABLE went AS
            SELECT row_number() OVER () AS id, * FROM (FROM old_files EXCEPT ALL FROM new_files);
        CREATE OR REPLACE TEMP TABLE came AS
            SELECT row_number() OVER () AS id, * FROM (FROM new_files EXCEPT ALL FROM old_files);
        CREATE OR REPLACE TEMP TABLE paired (change TEXT, old_id BIGINT, new_id BIGINT);
        """
    )
    for change, keys in _PAIRINGS:
        # Copies of one file pair off one to one.
        turn = f"row_number() OVER (PARTITION BY {keys} ORDER BY path, label) AS turn"
        same = " AND ".join(f"a.{key} IS NOT DISTINCT FROM b.{key}" for key in keys.split(", "))
        execute(
            f"""
            INSERT INTO paired SELECT '{change}', a.id, b.id
            FROM (SELECT *, {turn} FROM went ANTI JOIN paired ON id = old_id) a
            JOIN (SELECT *, {turn} FROM came ANTI JOIN paired ON id = new_id) b
            ON {same} AND a.turn = b.turn
            """
        )
    execute(
        """
        CREATE OR REPLACE TEMP TABLE changes AS
        SELECT change, b.path, b.label, a.path AS old_path, a.label AS old_label
        FROM paired JOIN went a ON a.id = old_id JOIN came b ON b.id = new_id
        UNION ALL
        SELECT 'added', path, label, path, label FROM came ANTI JOIN paired ON id = new_id
        UNION ALL
        SELECT if(path IN (SELECT source FROM rejects WHERE reason NOT LIKE 'missing%'),
                  'rejected', 'removed'), path, label, path, label
        FROM went ANTI JOIN paired ON id = old_id
        """
    )
    counts = dict(execute("SELECT change, count(*) FROM changes GROUP BY change").fetchall())
    files = tables.rows(
        """
        FROM changes QUALIFY row_number() OVER (PARTITION BY change ORDER BY path, label) <= $n
        ORDER BY list_position($order, change), path, label
        """,
        n=max(1, limit // max(len(counts), 1)),
        order=list(CHANGES),
    )
    labels = execute(
        """
        SELECT label, count(*)
        FROM (SELECT unnest(if(label IS DISTINCT FROM old_label, [label, old_label], [label]))
                     AS label FROM changes WHERE change != 'renamed')
        GROUP BY label
        """
    ).fetchall()
    counts = {change: counts[change] for change in CHANGES if change in counts}
    return ChangedFiles(counts, tuple(ChangedFile(**file) for file in files), dict(labels))
